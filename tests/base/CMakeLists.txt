dt_test(base_test SOURCES config_test.cpp json_test.cpp process_test.cpp thread_pool_test.cpp weights_test.cpp
        LIBRARIES dt_base GTest::gtest_main)
dt_merge_sources(base_test)

add_executable(copy_weights copy_weights.cpp)
target_link_libraries(copy_weights PRIVATE dt_base)
dt_target(copy_weights GLUE)
