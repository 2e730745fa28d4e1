target_sources(dt_trainers PRIVATE
  flags.cpp
  foreign_flags.cpp
  loop.cpp
  lr_schedule.cpp
  metrics.cpp
  options.cpp
  sample_order.cpp)
