# Stands in for the project while the tests build its wheel: it installs from a finished build what pip's own build would
# take a quarter of an hour to compile again.
cmake_minimum_required(VERSION 3.22)
project(prebuilt LANGUAGES NONE)

load_cache("${BUILD}" READ_WITH_PREFIX built_ DT_TORCH_ROOT)
file(REAL_PATH "${DT_TORCH_DIR}" given)
if(NOT given STREQUAL built_DT_TORCH_ROOT OR NOT EXISTS "${DT_PYARROW}/include/arrow/api.h")
  message(FATAL_ERROR "The backend gave the torch '${DT_TORCH_DIR}' and the pyarrow '${DT_PYARROW}'.")
endif()

add_custom_target(dt_package)
install(SCRIPT "${BUILD}/cmake_install.cmake" COMPONENT wheel)
