target_sources(dt_trainers PRIVATE
  encoders.cpp
  flow.cpp
  flux_pipeline.cpp)

add_subdirectory(files)
add_subdirectory(models)
add_subdirectory(tokenizers)
