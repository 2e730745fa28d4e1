dt_test(disk_test PCH RANKS 1 2 LIBRARIES dt dt_comm dt_nccl_stand_in dt_offload dt_simulator
        SOURCES ../runtime/main.cpp ../runtime/support.cpp disk_test.cpp fp8_test.cpp recovery_test.cpp)
if(DT_HAS_CUDA)
  add_dependencies(disk_test comm_stand_in_probe)
endif()
dt_mpi_test(disk_test.nccl_stand_in.np2 2 $<TARGET_FILE:disk_test> --nccl_stand_in --gtest_filter=Disk.Fp8Is*)
