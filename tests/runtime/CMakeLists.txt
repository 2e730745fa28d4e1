# The suites of checkpoints, the disk and the optimizer's state use these too.
add_library(runtime_test_support STATIC support.cpp)
target_link_libraries(runtime_test_support PUBLIC dt)
dt_target(runtime_test_support GLUE)

add_library(runtime_test_main OBJECT main.cpp)
target_link_libraries(runtime_test_main PUBLIC runtime_test_support dt_comm dt_nccl_stand_in dt_simulator GTest::gtest)
dt_target(runtime_test_main GLUE)

dt_test(runtime_test PCH RANKS 1 2 3 LIBRARIES runtime_test_main
        SOURCES engine_test.cpp memory_test.cpp parity_test.cpp recovery_test.cpp training_test.cpp)
dt_merge_sources(runtime_test)
foreach(ranks 2 3)
  dt_mpi_test(runtime_test.nccl_stand_in.np${ranks} ${ranks} $<TARGET_FILE:runtime_test> --nccl_stand_in
              --gtest_filter=-*/cpu_*:Memory.*)
endforeach()

dt_test(forecast_test SOURCES forecast_test.cpp LIBRARIES dt GTest::gtest_main)
