# What find_package(archkiln) finds in an installed package.
include("${CMAKE_CURRENT_LIST_DIR}/share/cmake/archkiln-config.cmake")
