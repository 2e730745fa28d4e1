target_sources(dt PRIVATE device_state.cpp disk_state.cpp host_state.cpp passes.cpp sharded_optimizer.cpp)
target_sources(dt PRIVATE memory_store.cpp state_options.cpp statistics.cpp update_rule.cpp update_stream.cpp)
target_sources(dt PRIVATE rules/adafactor.cpp rules/adamw.cpp rules/adamw_8bit.cpp rules/external.cpp rules/prodigy.cpp)
