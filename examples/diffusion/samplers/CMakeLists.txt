add_library(dt_samplers STATIC noise_schedule.cpp sampler.cpp)
target_link_libraries(dt_samplers PUBLIC dt_base PRIVATE dt_model_files)
dt_target(dt_samplers GLUE)
dt_merge_sources(dt_samplers)
