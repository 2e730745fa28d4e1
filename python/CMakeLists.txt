# The package dt_runtime, assembled in <build>/python.

option(DT_BUILD_PYTHON "Build the Python package if LibTorch comes from a torch wheel" ${PROJECT_IS_TOP_LEVEL})
if(NOT DT_BUILD_PYTHON OR NOT EXISTS ${DT_TORCH_ROOT}/version.py)
  return()
endif()

# The interpreter that this torch is installed for: <prefix>/lib/python3.N/site-packages/torch.
if(NOT Python_EXECUTABLE)
  find_program(Python_EXECUTABLE python3 HINTS ${DT_TORCH_ROOT}/../../../../bin)
endif()
find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(WARNING "Python's headers were not found, so dt_runtime is not built. Install python3-dev.")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/dt_runtime)
Python_add_library(dt_python MODULE WITH_SOABI binding.cpp interop.cpp)
target_link_libraries(dt_python PRIVATE dt ${DT_TORCH_ROOT}/lib/libtorch_python.so)
set_target_properties(dt_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package}
                                           CXX_VISIBILITY_PRESET hidden)
dt_target(dt_python GLUE)
dt_merge_sources(dt_python)

file(STRINGS ${DT_TORCH_ROOT}/version.py torch_version REGEX "^__version__ = ")
string(REGEX REPLACE "^__version__ = ['\"](.*)['\"]" "\\1" torch_version "${torch_version}")
file(CONFIGURE OUTPUT ${package}/build.json CONTENT [[{"dt": "@PROJECT_VERSION@", "torch": "@torch_version@"}]])

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/dt_runtime dt_runtime/*.py
     dt_runtime/*.pyi dt_runtime/py.typed)
foreach(source IN LISTS sources)
  set(original ${CMAKE_CURRENT_SOURCE_DIR}/dt_runtime/${source})
  add_custom_command(OUTPUT ${package}/${source} DEPENDS ${original} VERBATIM
                     COMMAND ${CMAKE_COMMAND} -E copy ${original} ${package}/${source})
  target_sources(dt_python PRIVATE ${package}/${source})
endforeach()
