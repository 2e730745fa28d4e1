add_subdirectory(kernels)

add_library(dt_offload STATIC backend.cpp codec.cpp device.cpp direct_file.cpp fused_update.cpp home.cpp host_limit.cpp
                              host_worker.cpp io_pool.cpp ledger.cpp memory.cpp scratch_file.cpp shortage.cpp slab.cpp
                              timeline.cpp cuda/driver.cpp)
target_sources(dt_offload PRIVATE codecs/fp8.cpp homes/file_home.cpp homes/in_place_home.cpp homes/masters_home.cpp
                                  homes/memory_home.cpp)
dt_target(dt_offload GLUE)
dt_merge_sources(dt_offload)
target_link_libraries(dt_offload PUBLIC dt_base dt_comm dt_kernels PRIVATE dt_simulator nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
if(DT_HAS_CUDA)
  target_sources(dt_offload PRIVATE cuda/allocations.cpp cuda/allocators.cpp cuda/open.cpp)
  target_link_libraries(dt_offload PRIVATE dt_cuda)
else()
  target_sources(dt_offload PRIVATE cuda/absent.cpp)
endif()
if(DT_NVCC)
  dt_add_cuda_source(dt_offload kernels/fused_8bit.cu)
  target_compile_definitions(dt_offload PRIVATE DT_HAS_NVCC)
endif()
