# The part of the public API that needs no engine: configuration and weight files.
add_library(dt_base STATIC config.cpp file.cpp rehearsal.cpp safetensors.cpp spelling.cpp weights.cpp)
target_include_directories(dt_base PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/runtime/include>)
target_link_libraries(dt_base PUBLIC dt_torch PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
dt_target(dt_base GLUE)
dt_merge_sources(dt_base)

# dt::run. Apart from dt_base, which needs no MPI.
add_library(dt_run STATIC run.cpp)
target_include_directories(dt_run PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
target_link_libraries(dt_run PRIVATE dt_base dt_comm)
dt_target(dt_run GLUE)
