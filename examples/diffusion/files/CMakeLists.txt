target_sources(dt_trainers PRIVATE
  finder.cpp
  layout.cpp
  locate.cpp
  lora_files.cpp
  original_keys.cpp
  part.cpp
  pipeline_folder.cpp
  prediction.cpp
  read_lora.cpp
  results.cpp
  single_file.cpp
  source.cpp
  vocabulary.cpp)
