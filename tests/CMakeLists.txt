find_package(GTest REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)

# dt_mpi_test(<name> <ranks> <program> [<argument>...])
#
# A name that ends in ".long" gets the label long, so that scripts/test runs it only with --long.
function(dt_mpi_test name ranks)
  add_test(NAME ${name} COMMAND ${MPIEXEC_EXECUTABLE} --allow-run-as-root --oversubscribe --bind-to none -np ${ranks}
                                ${ARGN})
  # With more ranks than cores, Open MPI would yield at each poll, and so give other work whole time slices. dt sleeps.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "OMP_NUM_THREADS=1;OMPI_MCA_mpi_yield_when_idle=0" TIMEOUT 1800
                       PROCESSORS ${ranks} SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "Running 0 tests")
  if(name MATCHES "\\.long$")
    set_tests_properties(${name} PROPERTIES LABELS long)
  endif()
endfunction()

# dt_test(<name> SOURCES <file>... [LIBRARIES <target>...] [RANKS <count>... [LONG <filter>]] [PCH])
#
# One GoogleTest program, which brings its own main() or lists GTest::gtest_main. It runs once alone, or under mpirun
# for each of RANKS. The cases that the filter LONG matches then become long tests of their own.
function(dt_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "PCH" "LONG" "SOURCES;LIBRARIES;RANKS")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest)
  if(arg_PCH)
    dt_target(${name} PCH)
  else()
    dt_target(${name} GLUE)
  endif()
  if(NOT arg_RANKS)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT 900)
  endif()
  foreach(ranks IN LISTS arg_RANKS)
    dt_mpi_test(${name}.np${ranks} ${ranks} $<TARGET_FILE:${name}> --gtest_filter=-${arg_LONG})
    if(arg_LONG)
      dt_mpi_test(${name}.np${ranks}.long ${ranks} $<TARGET_FILE:${name}> --gtest_filter=${arg_LONG})
    endif()
  endforeach()
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite IN LISTS suites)
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
