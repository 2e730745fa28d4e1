target_sources(dt PRIVATE coded_update.cpp device_state.cpp disk_state.cpp host_state.cpp optimizer_state.cpp
  sharded_optimizer.cpp)
