target_sources(dt_trainers PRIVATE
  steps.cpp
  validation.cpp)
