# By itself, since the models and the tokenizers write files too.
add_library(dt_files STATIC files.cpp)
target_include_directories(dt_files PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
target_link_libraries(dt_files PRIVATE dt_text)
dt_target(dt_files GLUE)

target_sources(dt_trainers PRIVATE
  console.cpp
  flags.cpp
  out_of_memory.cpp
  read_ahead.cpp
  tensors.cpp)
target_link_libraries(dt_trainers PUBLIC dt_files)
