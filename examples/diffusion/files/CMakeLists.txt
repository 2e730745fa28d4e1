target_sources(dt_trainers PRIVATE
  layout.cpp
  locate.cpp
  lora_files.cpp
  original_keys.cpp
  part.cpp
  results.cpp
  single_file.cpp
  source.cpp)
