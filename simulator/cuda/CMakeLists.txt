# It takes the name of NVIDIA's driver, so it has a folder to itself, and nothing links it.
find_path(DT_CUDNN_INCLUDE cudnn_graph.h HINTS ${DT_TORCH_ROOT}/../nvidia/cudnn/include ${DT_CUDA_INCLUDE})
if(NOT DT_CUDNN_INCLUDE)
  message(STATUS "cuDNN's headers were not found, so there is no CUDA stand-in")
  return()
endif()

add_library(dt_cuda_stand_in SHARED
  capacity.cpp cards.cpp cublas.cpp cudnn.cpp driver_api.cpp kernels.cpp log.cpp memory.cpp nccl.cpp nvml.cpp
  runtime_api.cpp settings.cpp thin_host.cpp timeline.cpp)
dt_target_without_torch(dt_cuda_stand_in)
target_include_directories(dt_cuda_stand_in SYSTEM PRIVATE
  ${DT_CUDA_INCLUDE} ${DT_CUDA_CRT_INCLUDE} ${DT_CUDNN_INCLUDE} ${DT_NCCL_INCLUDE})
target_link_libraries(dt_cuda_stand_in PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(dt_cuda_stand_in PRIVATE -Wl,-Bsymbolic)
set(folder ${PROJECT_BINARY_DIR}/cuda_stand_in)
set_target_properties(dt_cuda_stand_in PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${folder})
# It answers for NVML too, through an empty library that needs it. A wheel cannot hold a symbolic link, and a copy would
# have settings and counts of its own.
add_custom_command(TARGET dt_cuda_stand_in POST_BUILD WORKING_DIRECTORY ${folder} VERBATIM
                   COMMAND ${CMAKE_COMMAND} -E rm -f libnvidia-ml.so.1
                   COMMAND ${CMAKE_C_COMPILER} -shared -Wl,--no-as-needed libcuda.so.1 -o libnvidia-ml.so.1)
