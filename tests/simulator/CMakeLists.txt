dt_test(simulator_test
  SOURCES arithmetic_test.cpp device_test.cpp main.cpp races_test.cpp shapes_test.cpp timing_test.cpp workloads.cpp
  LIBRARIES dt_simulator)
target_compile_definitions(simulator_test PRIVATE AT_PER_OPERATOR_HEADERS)
dt_merge_sources(simulator_test)
