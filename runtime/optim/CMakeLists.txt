target_sources(dt PRIVATE device_state.cpp disk_state.cpp host_state.cpp sharded_optimizer.cpp update_rule.cpp)
target_sources(dt PRIVATE rules/adamw.cpp rules/adamw_8bit.cpp rules/external.cpp)
