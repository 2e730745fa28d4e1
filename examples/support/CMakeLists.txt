target_sources(dt_trainers PRIVATE
  console.cpp
  files.cpp
  out_of_memory.cpp
  tensors.cpp)
