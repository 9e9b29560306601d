cmake_minimum_required(VERSION 3.26)
project(archkiln LANGUAGES CXX)

set(CMAKE_INSTALL_MESSAGE NEVER)

find_package(archkiln CONFIG REQUIRED PATHS "${PROJECT_SOURCE_DIR}/cmake" NO_DEFAULT_PATH)
archkiln_add_module(PACKAGE archkiln)

# Other projects build with the same CMake function, device headers and runtime.
install(DIRECTORY cmake template DESTINATION archkiln/share PATTERN __pycache__ EXCLUDE)
install(DIRECTORY src/device src/runtime DESTINATION archkiln/share/src)
# A new project also starts with our matrix and workflows.
install(FILES arch_matrix.toml .gitattributes DESTINATION archkiln/share/template)
install(DIRECTORY .github/workflows DESTINATION archkiln/share/template/.github)
