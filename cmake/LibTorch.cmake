# Finds LibTorch, and the CUDA runtime and NCCL that it brings.
#
# Defines dt_torch, and dt_cuda when DT_HAS_CUDA is true. find_package(Torch) is of no use here: on a CUDA wheel it
# fails without a CUDA toolkit, which dt never needs.

include(${CMAKE_CURRENT_LIST_DIR}/LibTorchFolder.cmake)

dt_named_libtorch(torch_root)
if(NOT torch_root)
  file(GLOB torch_root "${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/torch")
  list(POP_BACK torch_root newest)
  set(torch_root "${newest}")
endif()
if(NOT EXISTS "${torch_root}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "LibTorch was not found: there is no ${torch_root}/lib/libtorch_cpu.so. Run scripts/setup, or "
                      "set DT_TORCH_DIR to its folder.")
endif()
file(REAL_PATH "${torch_root}" torch_root)
set(DT_TORCH_ROOT "${torch_root}" CACHE INTERNAL "The LibTorch in use")
dt_libtorch_version(DT_TORCH_VERSION "${torch_root}")
# What a process that uses dt loads beside the system's libraries.
set(DT_TORCH_LIBRARIES ${torch_root}/lib/libtorch_cpu.so ${torch_root}/lib/libc10.so)

add_library(dt_torch INTERFACE)
target_compile_features(dt_torch INTERFACE cxx_std_20)
target_include_directories(dt_torch SYSTEM INTERFACE ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)
target_link_libraries(dt_torch INTERFACE ${DT_TORCH_LIBRARIES} Threads::Threads)

set(DT_HAS_CUDA OFF)
if(DT_WITH_CUDA AND EXISTS ${torch_root}/lib/libtorch_cuda.so)
  # A wheel's own copies come first: a second CUDA runtime or NCCL in the process would not be the one LibTorch uses.
  file(GLOB wheel_folders "${torch_root}/../nvidia/*")
  set(DT_CUDA_ROOTS ${wheel_folders} ${torch_root} ${DT_CUDA_HEADERS} $ENV{CUDA_HOME} /usr/local/cuda)
  foreach(variable DT_CUDA_INCLUDE DT_CUDA_CRT_INCLUDE DT_NCCL_INCLUDE DT_CUDART DT_NCCL)
    unset(${variable} CACHE)
  endforeach()
  find_path(DT_CUDA_INCLUDE cuda_runtime_api.h HINTS ${DT_CUDA_ROOTS} PATH_SUFFIXES include)
  find_path(DT_CUDA_CRT_INCLUDE crt/host_defines.h HINTS ${DT_CUDA_ROOTS} PATH_SUFFIXES include)
  find_path(DT_NCCL_INCLUDE nccl.h HINTS ${DT_CUDA_ROOTS} PATH_SUFFIXES include)
  find_library(DT_CUDART NAMES libcudart.so.13 libcudart.so.12 cudart NAMES_PER_DIR HINTS ${DT_CUDA_ROOTS}
               PATH_SUFFIXES lib lib64)
  find_library(DT_NCCL NAMES libnccl.so.2 nccl NAMES_PER_DIR HINTS ${DT_CUDA_ROOTS} PATH_SUFFIXES lib lib64)
  if(DT_CUDA_INCLUDE AND DT_CUDA_CRT_INCLUDE AND DT_NCCL_INCLUDE AND DT_CUDART AND DT_NCCL)
    set(DT_HAS_CUDA ON)
    add_library(dt_cuda INTERFACE)
    target_include_directories(dt_cuda SYSTEM INTERFACE ${DT_CUDA_INCLUDE} ${DT_CUDA_CRT_INCLUDE} ${DT_NCCL_INCLUDE})
    # libtorch_cuda registers its kernels when loaded; no symbol of it is named, so the linker would drop it.
    target_link_libraries(dt_cuda INTERFACE
      "-Wl,--push-state,--no-as-needed,${torch_root}/lib/libtorch_cuda.so,--pop-state"
      ${torch_root}/lib/libc10_cuda.so ${DT_CUDART} dt_torch)
    list(APPEND DT_TORCH_LIBRARIES ${torch_root}/lib/libtorch_cuda.so ${torch_root}/lib/libc10_cuda.so ${DT_CUDART}
         ${DT_NCCL})
  elseif(SKBUILD) # pip shows no warnings.
    message(FATAL_ERROR "This torch has CUDA, but the CUDA or NCCL headers were not found. Set CUDA_HOME; or, for a dt "
                        "without CUDA, give pip --config-settings cmake.define.DT_WITH_CUDA=OFF.")
  else()
    message(WARNING "This LibTorch has CUDA, but the CUDA or NCCL headers were not found, so dt is built for the CPU "
                    "alone. scripts/setup installs them; or set CUDA_HOME.")
  endif()
endif()

# For an installed dt: the libraries that it looks for with whichever LibTorch it is given, and the system's own.
set(DT_LIBRARIES_WITH_TORCH "")
set(DT_LIBRARIES_APART "")
foreach(library IN LISTS DT_TORCH_LIBRARIES)
  cmake_path(GET library FILENAME name)
  file(GLOB with_torch "${torch_root}/lib/${name}" "${torch_root}/../nvidia/*/lib/${name}")
  if(with_torch)
    list(APPEND DT_LIBRARIES_WITH_TORCH ${name})
  else()
    list(APPEND DT_LIBRARIES_APART ${library})
  endif()
endforeach()
message(STATUS "LibTorch: ${torch_root} (CUDA and NCCL: ${DT_HAS_CUDA})")
