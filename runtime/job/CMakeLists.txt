# dt::run needs no engine, so the launcher links it alone.
add_library(dt_run STATIC run.cpp)
target_include_directories(dt_run PUBLIC ${PROJECT_SOURCE_DIR}/runtime/include)
target_link_libraries(dt_run PUBLIC dt_base PRIVATE dt_comm)
dt_target(dt_run GLUE)
