# archkiln_add_module(PACKAGE <name>)
#
# Builds <name>.launch, its stub, its fat binaries and its manifest from the project's
# arch_matrix.toml and src/ops/*/op.toml.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

function(archkiln_add_module)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "PACKAGE" "")
  if(NOT CMAKE_GENERATOR STREQUAL "Ninja")
    message(FATAL_ERROR "archkiln builds with Ninja, not ${CMAKE_GENERATOR}")
  endif()

  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH root)
  if(EXISTS "${root}/python/archkiln")
    set(compiler "${root}/python/archkiln/compiler")
  else()
    set(compiler "${root}/../compiler")
  endif()
  set(kiln "${CMAKE_CURRENT_BINARY_DIR}/kiln")
  set(step "${Python_EXECUTABLE}" "${compiler}/steps")

  # Each is a CMake variable, or else an environment variable. See docs/building.md.
  foreach(name IN ITEMS TARGETS OPS CROSS_RUN JOBS LINE WHEEL IMAGES)
    if(NOT DEFINED ARCHKILN_${name})
      set(ARCHKILN_${name} "$ENV{ARCHKILN_${name}}")
    endif()
    string(TOLOWER "${name}" option)
    string(REPLACE ";" " " value "${ARCHKILN_${name}}")
    list(APPEND options "--${option}=${value}")
  endforeach()

  file(GLOB declarations CONFIGURE_DEPENDS
       "${PROJECT_SOURCE_DIR}/arch_matrix.toml" "${PROJECT_SOURCE_DIR}/src/ops/*/*.toml"
       "${PROJECT_SOURCE_DIR}/src/ops/*/tuned/*.toml")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${declarations})
  execute_process(
    COMMAND ${step} configure "${kiln}" "--project=${PROJECT_SOURCE_DIR}" "--include=${root}/src"
            "--package=${arg_PACKAGE}" ${options}
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "archkiln could not plan this build; the cause is above")
  endif()
  include("${kiln}/units.cmake")

  set(packed "${kiln}/packed/images/manifest.json")
  if(ARCHKILN_IMAGES)
    # Ninja does not know when images that came from elsewhere change.
    file(REMOVE "${packed}")
  endif()
  add_custom_command(
    OUTPUT "${packed}"
    COMMAND ${step} pack "${kiln}" "${CMAKE_BINARY_DIR}/.ninja_log"
    DEPENDS "${kiln}/plan.json" "${kiln}/origin.json" ${linked}
    COMMENT "pack the images" VERBATIM)
  add_custom_target(${arg_PACKAGE}_images ALL DEPENDS "${packed}")
  install(DIRECTORY "${kiln}/packed/" DESTINATION ${arg_PACKAGE})
  if(ARCHKILN_LINE)
    return()
  endif()

  set(module ${arg_PACKAGE}_launch)
  nanobind_add_module(${module} NOMINSIZE BACKEND_MODULE nanobind_backend
                      "${kiln}/launch.cpp" "${root}/src/runtime/session.cpp"
                      "${root}/src/runtime/python_host.cpp")
  target_include_directories(${module} PRIVATE "${root}/src")
  # Ninja goes by dates, so the sources' content is made part of the command.
  file(GLOB runtime "${root}/src/runtime/*")
  set(contents "${nanobind_VERSION}")
  foreach(source IN LISTS runtime)
    file(SHA256 "${source}" digest)
    string(SHA256 contents "${contents}${digest}")
  endforeach()
  target_compile_definitions(${module} PRIVATE AK_RUNTIME_SOURCES=${contents})
  target_compile_features(${module} PRIVATE cxx_std_20)
  # Rules are evaluated on whatever sizes a caller passes.
  target_compile_options(${module} PRIVATE $<$<CXX_COMPILER_ID:GNU,Clang>:-fwrapv>)
  target_compile_options(${module} PRIVATE $<$<CXX_COMPILER_ID:MSVC>:/bigobj>)
  set_target_properties(${module} PROPERTIES OUTPUT_NAME launch JOB_POOL_COMPILE archkiln)

  install(TARGETS ${module} LIBRARY DESTINATION ${arg_PACKAGE})
  if(ARCHKILN_WHEEL AND LINUX)
    # conda's compilers write their own folder into every library.
    set(installed "\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${arg_PACKAGE}")
    install(CODE "file(RPATH_REMOVE FILE \"${installed}/$<TARGET_FILE_NAME:${module}>\")")
  endif()
  install(FILES "${kiln}/launch.pyi" DESTINATION ${arg_PACKAGE})
endfunction()
