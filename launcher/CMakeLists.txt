find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS program_options)
pkg_check_modules(HWLOC REQUIRED IMPORTED_TARGET hwloc>=2.0)
pkg_check_modules(YAML_CPP REQUIRED IMPORTED_TARGET yaml-cpp>=0.6)

# Apart from the trainers, so that tests can launch a program of their own.
add_library(dt_launcher STATIC
  accelerate.cpp choices.cpp command_line.cpp config_file.cpp configure.cpp cores.cpp deepspeed.cpp help.cpp job.cpp
  launch.cpp programs.cpp python.cpp reader.cpp sandbox.cpp script_card.cpp script_variables.cpp supervisor.cpp)
target_link_libraries(dt_launcher PUBLIC dt_base Boost::program_options
                      PRIVATE dt_offload dt_run dt_simulator dt_text nlohmann_json::nlohmann_json PkgConfig::HWLOC
                              PkgConfig::YAML_CPP)
dt_target(dt_launcher GLUE)
dt_merge_sources(dt_launcher)

add_executable(dt_launch main.cpp)
target_link_libraries(dt_launch PRIVATE dt_launcher dt_trainers)
dt_target(dt_launch GLUE)
if(TARGET dt_cuda_stand_in)
  add_dependencies(dt_launch dt_cuda_stand_in)
endif()

# What is installed as bin/dt_launch.
list(JOIN DT_LIBRARIES_WITH_TORCH ":" with_torch)
list(JOIN DT_LIBRARIES_APART ":" apart)
add_executable(dt_starter starter.cpp)
target_link_libraries(dt_starter PRIVATE dt_system)
target_compile_definitions(dt_starter PRIVATE DT_TORCH_VERSION="${DT_TORCH_VERSION}" DT_TORCH_ROOT="${DT_TORCH_ROOT}"
                           DT_LIBRARIES_WITH_TORCH="${with_torch}" DT_LIBRARIES_APART="${apart}")
dt_target_without_torch(dt_starter)
