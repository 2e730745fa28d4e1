# The Python tests beside it run it.
add_executable(faulty_trainer faulty_trainer.cpp)
target_link_libraries(faulty_trainer PRIVATE dt dt_comm)
dt_target(faulty_trainer PCH)
