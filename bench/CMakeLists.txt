add_executable(bench_host_adamw host_adamw.cpp)
target_link_libraries(bench_host_adamw PRIVATE dt_kernels)
dt_target(bench_host_adamw)

add_executable(bench_overlap overlap.cpp)
target_link_libraries(bench_overlap PRIVATE dt dt_simulator)
dt_target(bench_overlap PCH)

add_executable(bench_disk disk.cpp)
target_link_libraries(bench_disk PRIVATE dt)
dt_target(bench_disk PCH)

add_executable(bench_activations activations.cpp)
target_link_libraries(bench_activations PRIVATE dt dt_simulator)
dt_target(bench_activations GLUE)

find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS program_options)
add_executable(bench_step step.cpp)
target_link_libraries(bench_step PRIVATE dt_models Boost::program_options)
dt_target(bench_step PCH)

find_package(MPI REQUIRED COMPONENTS C)
add_executable(bench_reduce_scatter reduce_scatter.cpp)
target_compile_definitions(bench_reduce_scatter PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_link_libraries(bench_reduce_scatter PRIVATE dt_comm MPI::MPI_C)
dt_target(bench_reduce_scatter GLUE)
