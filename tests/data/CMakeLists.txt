add_executable(data_probe probe.cpp)
target_link_libraries(data_probe PRIVATE dt_trainers dt_images nlohmann_json::nlohmann_json)
dt_target(data_probe GLUE)
