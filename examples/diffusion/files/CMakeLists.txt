target_sources(dt_trainers PRIVATE part.cpp)
