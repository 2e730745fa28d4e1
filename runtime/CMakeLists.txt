add_library(dt STATIC engine.cpp engine_impl.cpp setup.cpp job/trace_file.cpp)
add_library(dt::dt ALIAS dt)
dt_target(dt GLUE)
target_link_libraries(dt PUBLIC dt_base dt_run PRIVATE dt_offload dt_partition)

foreach(folder autograd checkpoint interop job optim paging plan)
  add_subdirectory(${folder})
endforeach()
dt_merge_sources(dt)
