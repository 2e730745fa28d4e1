# Finds an nvcc for dt's own kernel. Without one, DT_NVCC is empty and the 8-bit update uses LibTorch's operators.
#
# CMake's CUDA language is of no use here: it wants a whole toolkit, and nvcc's wheel has only the compiler.

# The source says where a multiplication and an addition fuse, so that a GPU rounds as the host does.
set(DT_NVCC_FLAGS -std=c++20 --expt-relaxed-constexpr --fmad=false -ccbin ${CMAKE_CXX_COMPILER} -I${PROJECT_SOURCE_DIR})

function(dt_find_nvcc)
  set(DT_NVCC "" CACHE INTERNAL "The nvcc in use")
  if(NOT DT_HAS_CUDA OR NOT DT_WITH_NVCC)
    return()
  endif()
  # The kernel is launched through LibTorch's CUDA runtime, so the two must be of one major version.
  file(STRINGS ${DT_CUDA_INCLUDE}/cuda_runtime_api.h version REGEX "^#define CUDART_VERSION ")
  string(REGEX REPLACE "[^0-9]*([0-9]+)[0-9][0-9][0-9].*" "\\1" major "${version}")
  set(reason "there is no nvcc for CUDA ${major}")
  foreach(root IN LISTS DT_CUDA_ROOTS)
    execute_process(COMMAND ${root}/bin/nvcc --version OUTPUT_VARIABLE answer ERROR_QUIET)
    if(NOT answer MATCHES "release ${major}\\.")
      continue()
    endif()
    # nvcc refuses a compiler or a C library that is newer than it knows, and that must not keep dt from building.
    string(SHA1 pair "${root} ${answer} ${CMAKE_CXX_COMPILER} ${CMAKE_CXX_COMPILER_VERSION}")
    set(status 0)
    if(NOT pair STREQUAL DT_NVCC_TRIED)
      execute_process(COMMAND ${root}/bin/nvcc ${DT_NVCC_FLAGS} -c -x cu /dev/null -o ${PROJECT_BINARY_DIR}/nvcc_trial.o
                      RESULT_VARIABLE status ERROR_VARIABLE complaint)
    endif()
    if(status EQUAL 0)
      set(DT_NVCC_TRIED "${pair}" CACHE INTERNAL "The nvcc and the compiler that work together")
      set(DT_NVCC ${root}/bin/nvcc CACHE INTERNAL "The nvcc in use")
      message(STATUS "nvcc: ${DT_NVCC}")
      return()
    endif()
    set(reason "${root}/bin/nvcc does not work here:\n${complaint}")
  endforeach()
  message(WARNING "The 8-bit update on a GPU will take dozens of kernels instead of one, since ${reason}\n"
                  "Set CUDA_HOME to a toolkit for CUDA ${major}, or turn DT_WITH_NVCC off.")
endfunction()

dt_find_nvcc()

# dt_add_cuda_source(<target> <source>)
#
# Compiles machine code for each major architecture that nvcc knows, and PTX for later ones.
function(dt_add_cuda_source target source)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${source}.o)
  add_custom_command(OUTPUT ${object} DEPENDS ${source} ${DT_NVCC} DEPFILE ${object}.d VERBATIM COMMAND_EXPAND_LISTS
                     COMMAND ${DT_NVCC} ${DT_NVCC_FLAGS} -O2 -arch=all-major -Wno-deprecated-gpu-targets
                             -Xfatbin=-compress-all -Xcompiler=-fPIC $<$<BOOL:${DT_WERROR}>:-Werror=all-warnings>
                             -MD -MF ${object}.d -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object})
  target_sources(${target} PRIVATE ${object})
endfunction()
