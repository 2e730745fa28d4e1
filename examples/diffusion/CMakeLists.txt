target_sources(dt_trainers PRIVATE
  family.cpp
  flow.cpp
  flux_family.cpp
  options.cpp
  pipeline.cpp
  scripts.cpp
  trainer.cpp
  traits.cpp
  unet_family.cpp)

add_subdirectory(files)
add_subdirectory(models)
add_subdirectory(samplers)
add_subdirectory(tokenizers)
