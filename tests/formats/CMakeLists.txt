add_executable(formats_probe probe.cpp)
target_link_libraries(formats_probe PRIVATE dt_trainers dt_models nlohmann_json::nlohmann_json)
dt_target(formats_probe GLUE)
