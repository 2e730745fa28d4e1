# What `cmake --install`, CPack and the wheel hold; docs/launcher.md shows the layout. The programs find each other
# by it, so it is the same on every system. The target dt_package builds all of it.

include(CMakePackageConfigHelpers)

# One shared library, so that a project which uses it needs none of the packages that dt was built with.
add_library(dt_shared SHARED $<TARGET_OBJECTS:dt> $<TARGET_OBJECTS:dt_base> $<TARGET_OBJECTS:dt_run>)
target_link_libraries(dt_shared PRIVATE dt)
target_link_options(dt_shared PRIVATE LINKER:--no-undefined)
set_target_properties(dt_shared PROPERTIES OUTPUT_NAME dt LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib
                      VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
dt_target(dt_shared)
add_custom_target(dt_package DEPENDS dt_shared)
if(DT_BUILD_PROGRAMS)
  add_dependencies(dt_package dt_launch dt_starter)
endif()

install(TARGETS dt_shared DESTINATION lib)
install(DIRECTORY base/include/dt runtime/include/dt DESTINATION include)
install(FILES LICENSE README.md DESTINATION share/doc/dt)
install(DIRECTORY docs DESTINATION share/doc/dt)

configure_file(cmake/dtConfig.cmake.in package/dtConfig.cmake @ONLY)
write_basic_package_version_file(package/dtConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/dtConfig.cmake ${PROJECT_BINARY_DIR}/package/dtConfigVersion.cmake
              cmake/LibTorchFolder.cmake DESTINATION lib/cmake/dt)

# dt_install_programs(<prefix> [<option of install>...])
function(dt_install_programs prefix)
  foreach(program dt_launch dt_nccl_probe dt_parquet)
    if(TARGET ${program})
      install(TARGETS ${program} DESTINATION ${prefix}libexec/dt ${ARGN})
    endif()
  endforeach()
  if(TARGET dt_cuda_stand_in)
    install(FILES $<TARGET_FILE:dt_cuda_stand_in> $<TARGET_FILE_DIR:dt_cuda_stand_in>/libnvidia-ml.so.1
            DESTINATION ${prefix}libexec/cuda_stand_in ${ARGN})
  endif()
  if(TARGET dt_starter)
    install(PROGRAMS $<TARGET_FILE:dt_starter> RENAME dt_launch DESTINATION ${prefix}bin ${ARGN})
  endif()
  if(TARGET dt_parquet)
    get_target_property(files dt_parquet DT_ARROW_FILES)
    install(FILES ${files} DESTINATION ${prefix}libexec/dt/arrow ${ARGN})
  endif()
endfunction()

# dt_install_python(<folder> [<option of install>...])
function(dt_install_python folder)
  install(TARGETS dt_python DESTINATION ${folder} ${ARGN})
  get_target_property(package dt_python LIBRARY_OUTPUT_DIRECTORY)
  # File by file, since the build folder keeps modules that have been renamed.
  get_target_property(files dt_python SOURCES)
  foreach(file IN LISTS files ITEMS ${package}/build.json)
    cmake_path(IS_PREFIX package ${file} is_in_package)
    if(is_in_package)
      cmake_path(RELATIVE_PATH file BASE_DIRECTORY ${package} OUTPUT_VARIABLE name)
      cmake_path(GET name PARENT_PATH subfolder)
      install(FILES ${file} DESTINATION ${folder}/${subfolder} ${ARGN})
    endif()
  endforeach()
endfunction()

if(TARGET dt_python)
  add_dependencies(dt_package dt_python)
  dt_install_python(lib/dt/python/dt_runtime)
  dt_install_python(dt_runtime COMPONENT wheel EXCLUDE_FROM_ALL)
endif()
if(SKBUILD AND NOT (TARGET dt_python AND DT_BUILD_PROGRAMS))
  message(FATAL_ERROR "A wheel needs DT_BUILD_PYTHON, DT_BUILD_PROGRAMS and Python's headers. On Debian and Ubuntu:\n"
                      "  sudo apt-get install python3-dev")
endif()

dt_install_programs("")
dt_install_programs(dt_runtime/ COMPONENT wheel EXCLUDE_FROM_ALL)
install(FILES launcher/_dt_launch.py DESTINATION . COMPONENT wheel EXCLUDE_FROM_ALL)

if(DT_HAS_CUDA)
  set(flavor cuda)
else()
  set(flavor cpu)
endif()
set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME dt-${PROJECT_VERSION}-torch${DT_TORCH_VERSION}-${flavor}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
include(CPack)
