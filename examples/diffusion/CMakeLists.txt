target_sources(dt_trainers PRIVATE
  data_flags.cpp
  family.cpp
  flow.cpp
  options.cpp
  pipeline.cpp
  scripts.cpp
  task.cpp
  trainer.cpp
  traits.cpp)

add_subdirectory(families)
add_subdirectory(files)
add_subdirectory(models)
add_subdirectory(samplers)
add_subdirectory(tokenizers)
