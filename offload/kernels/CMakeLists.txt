pkg_check_modules(HWY REQUIRED libhwy>=1.0.3)

add_library(dt_kernels STATIC fused_8bit_host.cpp host_kernels.cpp vector_kernels.cpp)
target_link_libraries(dt_kernels PUBLIC dt_system PRIVATE ${HWY_LINK_LIBRARIES})
target_include_directories(dt_kernels SYSTEM PRIVATE ${HWY_INCLUDE_DIRS})
# The source says where a multiplication and an addition fuse. Left to the compiler, a loop and its tail could differ.
target_compile_options(dt_kernels PRIVATE -ffp-contract=off)
dt_target(dt_kernels)
