# dt::run. Apart from dt_base, which needs no MPI.
add_library(dt_run STATIC ${CMAKE_CURRENT_LIST_DIR}/run.cpp)
target_include_directories(dt_run PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
target_link_libraries(dt_run PRIVATE dt_base dt_comm)
dt_target(dt_run GLUE)
