add_library(dt_partition STATIC bucket.cpp coordinator.cpp disk_prefetcher.cpp layout.cpp placement.cpp reducer.cpp
                                reduction.cpp sequencer.cpp weight_fetcher.cpp)
dt_target(dt_partition GLUE)
dt_merge_sources(dt_partition)
target_link_libraries(dt_partition PUBLIC dt_comm dt_offload)
