dt_test(disk_test PCH RANKS 1 2 LIBRARIES runtime_test_main dt_offload SOURCES disk_test.cpp fp8_test.cpp)
dt_mpi_test(disk_test.nccl_stand_in.np2 2 $<TARGET_FILE:disk_test> --nccl_stand_in --gtest_filter=Disk.Fp8Is*)
dt_merge_sources(disk_test)
