add_library(dt_partition STATIC coordinator.cpp layout.cpp sequencer.cpp)
dt_target(dt_partition)
dt_merge_sources(dt_partition)
target_link_libraries(dt_partition PUBLIC dt_comm)
