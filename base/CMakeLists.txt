# The part of the public API that needs no engine: configuration and weight files.
add_library(dt_base STATIC config.cpp file.cpp rehearsal.cpp safetensors.cpp shared_file.cpp spelling.cpp weights.cpp)
target_include_directories(dt_base PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(dt_base PUBLIC dt_torch PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
dt_target(dt_base GLUE)
dt_merge_sources(dt_base)

add_library(dt_text STATIC text.cpp)
target_include_directories(dt_text PUBLIC include)
dt_target(dt_text)

add_library(dt_files STATIC files.cpp)
target_link_libraries(dt_files PUBLIC dt_text)
dt_target(dt_files GLUE)

# The launcher chooses a Python before it has found LibTorch.
add_library(dt_interpreters STATIC interpreters.cpp)
target_compile_definitions(dt_interpreters PRIVATE DT_SETUP_PYTHON="${PROJECT_SOURCE_DIR}/.venv/bin/python")
dt_target_without_torch(dt_interpreters)
