dt_test(offload_test SOURCES offload_test.cpp LIBRARIES dt_offload dt_simulator GTest::gtest_main)
