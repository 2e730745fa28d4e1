# This part needs no library, so the programs that link no LibTorch can use it.
add_library(dt_system STATIC files.cpp interpreters.cpp process.cpp shared_file.cpp spelling.cpp text.cpp thread_pool.cpp)
target_include_directories(dt_system PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(dt_system PUBLIC Threads::Threads)
set_source_files_properties(interpreters.cpp PROPERTIES
                            COMPILE_DEFINITIONS DT_SETUP_PYTHON="${PROJECT_SOURCE_DIR}/.venv/bin/python")
dt_target_without_torch(dt_system)

# This is the part of the public API that needs no engine: configuration and weight files.
add_library(dt_base STATIC config.cpp json.cpp mappings.cpp rehearsal.cpp safetensors.cpp team.cpp weights.cpp)
target_link_libraries(dt_base PUBLIC dt_system dt_torch PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
dt_target(dt_base GLUE)
dt_merge_sources(dt_base)

# Only the programs read text that users wrote, so libdt does not depend on ICU.
if(DT_BUILD_PROGRAMS)
  find_package(ICU REQUIRED COMPONENTS uc)
  add_library(dt_text STATIC text_encoding.cpp)
  target_link_libraries(dt_text PUBLIC dt_system PRIVATE ICU::uc)
  dt_target_without_torch(dt_text)
endif()
