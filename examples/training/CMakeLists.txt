target_sources(dt_trainers PRIVATE
  checkpoints.cpp
  flags.cpp
  foreign_flags.cpp
  loop.cpp
  lr_schedule.cpp
  metrics.cpp
  options.cpp
  output_folder.cpp
  reports.cpp
  run_record.cpp
  sample_names.cpp
  signals.cpp
  sample_order.cpp)
