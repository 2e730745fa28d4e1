find_package(MPI REQUIRED COMPONENTS C)
pkg_check_modules(HWY REQUIRED IMPORTED_TARGET libhwy>=1.0.3)

add_library(dt_comm STATIC communicator.cpp connect.cpp mpi_communicator.cpp mpi_session.cpp pieces.cpp ring.cpp
                           shared_communicator.cpp sharing.cpp watchdog.cpp world.cpp)
target_compile_definitions(dt_comm PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_link_libraries(dt_comm PUBLIC dt_torch dt_system PRIVATE dt_base dt_simulator PkgConfig::HWY MPI::MPI_C)
dt_target(dt_comm)
dt_merge_sources(dt_comm)
target_sources(dt_comm PRIVATE sum_terms.cpp) # Highway includes it again, which a merged unit would not survive.

if(NOT DT_HAS_CUDA)
  target_sources(dt_comm PRIVATE no_nccl.cpp)
  return()
endif()

# The part that needs no MPI, which the probe shares.
add_library(dt_nccl STATIC nccl/cuda_platform.cpp nccl/link.cpp nccl/locations.cpp nccl/probe_child.cpp)
target_link_libraries(dt_nccl PUBLIC dt_torch PRIVATE dt_cuda ${DT_NCCL} ${CMAKE_DL_LIBS})
set_source_files_properties(nccl/locations.cpp PROPERTIES
                            COMPILE_DEFINITIONS DT_NCCL_PROBE="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/dt_nccl_probe")
dt_target(dt_nccl GLUE)

add_executable(dt_nccl_probe nccl/probe_main.cpp)
target_link_libraries(dt_nccl_probe PRIVATE dt_nccl)
dt_target(dt_nccl_probe GLUE)

target_sources(dt_comm PRIVATE nccl_communicator.cpp nccl/probe.cpp)
target_link_libraries(dt_comm PRIVATE dt_nccl)
add_dependencies(dt_comm dt_nccl_probe)
