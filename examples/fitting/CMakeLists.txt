target_sources(dt_trainers PRIVATE
  fitting.cpp
  recovery.cpp
  steps.cpp
  validation.cpp)
