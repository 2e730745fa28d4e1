add_library(dt_simulator STATIC
  access_log.cpp autocast.cpp backend.cpp copy.cpp cost.cpp cuda_card.cpp cuda_composites.cpp cuda_draws.cpp flights.cpp
  kernel.cpp machine.cpp memory.cpp operators.cpp products.cpp profile.cpp shape_rules.cpp simulator.cpp timeline.cpp
  timing.cpp twins.cpp workspace.cpp)
target_include_directories(dt_simulator PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(dt_simulator PUBLIC dt_torch)
target_compile_definitions(dt_simulator PRIVATE AT_PER_OPERATOR_HEADERS)
dt_target(dt_simulator GLUE)
dt_merge_sources(dt_simulator)

if(DT_HAS_CUDA)
  add_subdirectory(cuda)
endif()
