target_sources(dt_trainers PRIVATE
  family.cpp
  flow.cpp
  options.cpp
  pipeline.cpp
  scripts.cpp
  trainer.cpp
  traits.cpp)

add_subdirectory(families)
add_subdirectory(files)
add_subdirectory(models)
add_subdirectory(samplers)
add_subdirectory(tokenizers)
