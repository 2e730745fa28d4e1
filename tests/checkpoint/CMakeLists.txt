# Its own main() leaves the NCCL stand-in out, so that on cards it gets the real library.
dt_test(checkpoint_test RANKS 1 2 LIBRARIES runtime_test_support dt_simulator dt_comm
        SOURCES main.cpp run.cpp files_test.cpp resume_test.cpp)
target_compile_definitions(checkpoint_test PRIVATE DT_FORMAT_1="${CMAKE_CURRENT_SOURCE_DIR}/format-1")

# A run that passes from 2 ranks to 1, and from 1 to 3.
set(legs 2 1 3)
foreach(leg RANGE 2)
  list(GET legs ${leg} ranks)
  dt_mpi_test(checkpoint_test.relay${leg}.np${ranks} ${ranks} $<TARGET_FILE:checkpoint_test> --gtest_filter=Relay.*
              ${leg} ${CMAKE_CURRENT_BINARY_DIR}/relay)
  set_tests_properties(checkpoint_test.relay${leg}.np${ranks} PROPERTIES FIXTURES_SETUP checkpoint_relay${leg})
  if(leg GREATER 0)
    math(EXPR previous "${leg} - 1")
    set_tests_properties(checkpoint_test.relay${leg}.np${ranks} PROPERTIES FIXTURES_REQUIRED checkpoint_relay${previous})
  endif()
endforeach()
dt_merge_sources(checkpoint_test)
