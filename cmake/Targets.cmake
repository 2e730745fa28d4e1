# How every target of the project is compiled.

find_program(DT_CCACHE ccache)
if(DT_CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_DEPEND=1
      ${DT_CCACHE})
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold DT_HAS_MOLD)

add_library(dt_options INTERFACE)
target_compile_options(dt_options INTERFACE -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                       $<$<BOOL:${DT_WERROR}>:-Werror>)
target_include_directories(dt_options INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/base/include)
target_link_options(dt_options INTERFACE $<$<BOOL:${DT_HAS_MOLD}>:-fuse-ld=mold>)
# The wheel ships fmt headers of its own. Every file sees LibTorch's include path, so that all use one version.
target_link_libraries(dt_options INTERFACE dt_torch fmt::fmt-header-only)

# dt_target(<target> [GLUE] [PCH])
#
# GLUE is for code that only calls LibTorch operators: it runs as fast at -O1, and compiles in half the time.
# PCH implies GLUE, and precompiles the operators and the common torch::nn modules. It is for files that need
# torch::nn; narrow includes are faster for the rest.
function(dt_target target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GLUE;PCH" "" "")
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:dt_options>)
  if(arg_GLUE OR arg_PCH)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()
  if(arg_PCH)
    # -fPIC in programs too, where CMake would pass -fPIE: the header is only valid under the flags it was built with.
    # No ccache, which would spend longer on the 600 MB header than the compiler does.
    set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF CXX_COMPILER_LAUNCHER "")
    target_compile_options(${target} PRIVATE -fPIC)
    if(NOT target STREQUAL dt_pch)
      target_precompile_headers(${target} REUSE_FROM dt_pch)
    endif()
  endif()
endfunction()

# The same for a target that must not link LibTorch.
function(dt_target_without_torch target)
  target_compile_options(${target} PRIVATE $<TARGET_PROPERTY:dt_options,INTERFACE_COMPILE_OPTIONS> -O1)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
endfunction()

file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/pch.cpp CONTENT "")
add_library(dt_pch OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/pch.cpp)
target_precompile_headers(dt_pch PRIVATE
  <torch/nn/module.h> <torch/nn/modules/container/modulelist.h> <torch/nn/modules/conv.h>
  <torch/nn/modules/embedding.h> <torch/nn/modules/linear.h> <torch/nn/modules/normalization.h>)
dt_target(dt_pch PCH)
