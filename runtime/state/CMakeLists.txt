target_sources(dt PRIVATE device_state.cpp host_state.cpp)
