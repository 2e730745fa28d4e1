add_executable(crowded_gpu crowded_gpu.cpp)
target_link_libraries(crowded_gpu PRIVATE dt_trainers)
dt_target(crowded_gpu PCH)
