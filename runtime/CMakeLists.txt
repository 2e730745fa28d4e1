add_subdirectory(base)

add_library(dt STATIC
  autograd_link.cpp bucket.cpp core.cpp courier.cpp engine.cpp forecast.cpp gradient_flow.cpp
  loss_scale.cpp model.cpp model_files.cpp module_tensors.cpp packing.cpp paged_storage.cpp pager.cpp pager_writes.cpp
  policy.cpp recompute.cpp reducer.cpp residency.cpp setup.cpp stager.cpp survey.cpp trace_file.cpp trained_set.cpp)
add_library(dt::dt ALIAS dt)
dt_target(dt GLUE)
target_link_libraries(dt PUBLIC dt_base dt_run PRIVATE dt_offload dt_partition)

add_subdirectory(checkpoint)
add_subdirectory(plan)
add_subdirectory(state)
dt_merge_sources(dt)
