find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS program_options)

add_library(dt_trainers STATIC program.cpp)
target_link_libraries(dt_trainers PUBLIC Boost::program_options dt
                      PRIVATE dt_images dt_models dt_tokenizers nlohmann_json::nlohmann_json)
dt_target(dt_trainers GLUE)

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(part IN LISTS parts)
  cmake_path(GET part PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

if(DT_BUILD_TESTS)
  add_executable(embed_example embed/main.cpp)
  target_link_libraries(embed_example PRIVATE dt::dt)
  dt_target(embed_example PCH)
endif()
