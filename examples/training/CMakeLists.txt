target_sources(dt_trainers PRIVATE
  checkpoints.cpp
  fitting.cpp
  foreign_flags.cpp
  loop.cpp
  lr_schedule.cpp
  optimizer_flags.cpp
  options.cpp
  output_folder.cpp
  recovery.cpp
  reports.cpp
  run_record.cpp
  sample_names.cpp
  sample_order.cpp
  signals.cpp
  steps.cpp
  validation.cpp)
