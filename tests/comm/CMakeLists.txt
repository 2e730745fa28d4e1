if(DT_HAS_CUDA)
  # Only NCCL's header: the stand-in defines the functions.
  add_library(dt_nccl_header INTERFACE)
  target_include_directories(dt_nccl_header SYSTEM INTERFACE $<TARGET_PROPERTY:dt_cuda,INTERFACE_INCLUDE_DIRECTORIES>)

  add_library(dt_nccl_stand_in_library STATIC stand_in/library.cpp stand_in/peer.cpp stand_in/wire.cpp)
  target_link_libraries(dt_nccl_stand_in_library PUBLIC dt_nccl_header dt_comm dt_simulator)
  dt_target(dt_nccl_stand_in_library GLUE)
  dt_merge_sources(dt_nccl_stand_in_library)

  add_executable(comm_stand_in_probe stand_in/probe_main.cpp)
  target_link_libraries(comm_stand_in_probe PRIVATE dt_nccl_stand_in_library dt_nccl)
  dt_target(comm_stand_in_probe GLUE)

  add_library(dt_nccl_stand_in STATIC stand_in/install.cpp)
  target_compile_definitions(dt_nccl_stand_in PRIVATE DT_STAND_IN_PROBE="$<TARGET_FILE:comm_stand_in_probe>")
  target_link_libraries(dt_nccl_stand_in PUBLIC dt_nccl_stand_in_library)
else()
  add_library(dt_nccl_stand_in STATIC stand_in/absent.cpp)
endif()
dt_target(dt_nccl_stand_in GLUE)

add_library(comm_conformance OBJECT conformance.cpp)
target_link_libraries(comm_conformance PUBLIC dt_comm dt_offload GTest::gmock GTest::gtest_main)
dt_target(comm_conformance GLUE)

dt_test(comm_test SOURCES backends_test.cpp ring_test.cpp world_test.cpp
        LIBRARIES comm_conformance dt_nccl_stand_in dt_simulator RANKS 1 2 3
        LONG *TwoToThe31Elements/SharedMemory)
dt_merge_sources(comm_test)
if(DT_HAS_CUDA)
  target_sources(comm_test PRIVATE nccl_test.cpp)
  add_dependencies(comm_test comm_stand_in_probe)
endif()
dt_test(comm_cuda_test SOURCES cuda_test.cpp LIBRARIES comm_conformance RANKS 1 2)

# test_processes.py runs it.
add_executable(comm_scenario scenario.cpp)
target_compile_definitions(comm_scenario PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_link_libraries(comm_scenario PRIVATE dt_run dt_comm MPI::MPI_C)
dt_target(comm_scenario GLUE)
