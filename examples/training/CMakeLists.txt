target_sources(dt_trainers PRIVATE
  checkpoints.cpp
  flags.cpp
  foreign_flags.cpp
  loop.cpp
  lr_schedule.cpp
  metrics.cpp
  options.cpp
  sample_order.cpp)
