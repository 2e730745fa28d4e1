# The Python tests beside it run it.
add_executable(faulty_trainer faulty_trainer.cpp)
target_link_libraries(faulty_trainer PRIVATE dt dt_comm)
dt_target(faulty_trainer PCH)

add_library(refuse_renames MODULE refuse_renames.cpp)
set_target_properties(refuse_renames PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
dt_target_without_torch(refuse_renames)
