# The pytest files here and in tests/tokenizers drive this program.
add_executable(models_probe probe.cpp)
target_link_libraries(models_probe PRIVATE dt_trainers dt_models dt_samplers dt_simulator dt_tokenizers
                      nlohmann_json::nlohmann_json)
dt_target(models_probe PCH)
