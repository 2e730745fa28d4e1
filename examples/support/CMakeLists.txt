target_sources(dt_trainers PRIVATE console.cpp flags.cpp out_of_memory.cpp read_ahead.cpp tensors.cpp)
