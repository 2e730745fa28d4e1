# The suites of checkpoints, the disk and the optimizer's state use these too.
add_library(runtime_test_support STATIC support.cpp)
target_link_libraries(runtime_test_support PUBLIC dt)
dt_target(runtime_test_support GLUE)

add_library(runtime_test_main OBJECT main.cpp)
target_link_libraries(runtime_test_main PUBLIC runtime_test_support dt_comm dt_nccl_stand_in dt_simulator GTest::gtest)
dt_target(runtime_test_main GLUE)

dt_test(runtime_test PCH RANKS 1 LIBRARIES runtime_test_main
        SOURCES engine_test.cpp memory_test.cpp parity_test.cpp ranks_test.cpp recovery_test.cpp training_test.cpp)
dt_merge_sources(runtime_test)
target_sources(runtime_test PRIVATE fused_update_test.cpp team_test.cpp)

# One rank runs the whole matrix of parity_test.cpp, which takes ten times as long on two. So several ranks run a sample
# of it unless the tests are long: each stage with each offload on two, and with one offload on three.
set(offloads _ _hostoptimizer_ _hostweights_ _hostoptimizer_hostweights_)
set(variants fp32_accumulate2 bf16_accumulate1 fp16_accumulate2 fp32_accumulate1 bf16_accumulate2 fp16_accumulate1)
foreach(stage RANGE 3)
  foreach(place RANGE 3)
    math(EXPR turn "(5 * ${stage} + ${place}) % 6") # Each offload meets four variants, and so does each stage.
    list(GET offloads ${place} offload)
    list(GET variants ${turn} variant)
    string(APPEND sample_2 "*_stage${stage}${offload}${variant}:")
  endforeach()
  list(GET offloads ${stage} offload)
  math(EXPR turn "${stage} + 1")
  list(GET variants ${turn} variant)
  string(APPEND sample_3 "*_stage${stage}${offload}${variant}:")
endforeach()

# Three ranks crawl through the large models that measure memory, which one and two have measured already.
set(sweep_2 Matrix/*)
set(sweep_3 Matrix/*:Memory.*:Simulated.*)
set(program $<TARGET_FILE:runtime_test>)
foreach(ranks 2 3)
  dt_mpi_test(runtime_test.np${ranks} ${ranks} ${program} --gtest_filter=-${sweep_${ranks}})
  dt_mpi_test(runtime_test.sample.np${ranks} ${ranks} ${program} --gtest_filter=${sample_${ranks}})
  dt_mpi_test(runtime_test.np${ranks}.long ${ranks} ${program} --gtest_filter=${sweep_${ranks}})
  dt_mpi_test(runtime_test.nccl_stand_in.sample.np${ranks} ${ranks} ${program} --nccl_stand_in
              --gtest_filter=${sample_${ranks}}-*/cpu_*)
endforeach()
dt_mpi_test(runtime_test.nccl_stand_in.np2 2 ${program} --nccl_stand_in --gtest_filter=-Matrix/*:Memory.*)
dt_mpi_test(runtime_test.nccl_stand_in.np2.long 2 ${program} --nccl_stand_in --gtest_filter=Matrix/*-*/cpu_*)
dt_mpi_test(runtime_test.nccl_stand_in.np3.long 3 ${program} --nccl_stand_in --gtest_filter=-*/cpu_*:Memory.*)

dt_test(forecast_test SOURCES forecast_test.cpp LIBRARIES dt GTest::gtest_main)

# For scripts/gpu-check: the same tests, without the stand-in that takes the place of libnccl in runtime_test.
add_executable(runtime_cuda_test $<TARGET_OBJECTS:runtime_test> $<TARGET_OBJECTS:runtime_test_main>
                                 ${PROJECT_SOURCE_DIR}/tests/comm/stand_in/absent.cpp)
target_link_libraries(runtime_cuda_test PRIVATE runtime_test_support dt_comm dt_simulator GTest::gmock GTest::gtest)
dt_target(runtime_cuda_test GLUE)
