target_sources(dt_trainers PRIVATE
  console.cpp
  files.cpp
  tensors.cpp)
