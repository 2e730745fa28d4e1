# The files that need no torch::nn are a target of their own, so that they compile without the large header.
add_library(dt_model_files STATIC config_file.cpp format.cpp)
target_link_libraries(dt_model_files PUBLIC dt_base PRIVATE dt_text nlohmann_json::nlohmann_json)
dt_target(dt_model_files GLUE)
dt_merge_sources(dt_model_files)

add_library(dt_models STATIC clip.cpp flux.cpp flux_blocks.cpp layers.cpp lora.cpp model.cpp)
target_link_libraries(dt_models PUBLIC dt::dt PRIVATE dt_model_files)
dt_target(dt_models PCH)
dt_merge_sources(dt_models)
target_sources(dt_models PRIVATE t5.cpp unet.cpp unet_blocks.cpp vae.cpp) # These share private names with those.
