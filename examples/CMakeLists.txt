find_package(Boost 1.74 REQUIRED CONFIG COMPONENTS program_options)

add_library(dt_trainers STATIC)
target_link_libraries(dt_trainers PUBLIC Boost::program_options dt dt_text
                      PRIVATE dt_images dt_model_files dt_models dt_samplers dt_tokenizers nlohmann_json::nlohmann_json)
dt_target(dt_trainers GLUE)

file(GLOB parts CONFIGURE_DEPENDS */CMakeLists.txt)
list(REMOVE_ITEM parts ${CMAKE_CURRENT_SOURCE_DIR}/embed/CMakeLists.txt) # A project of its own.
foreach(part IN LISTS parts)
  cmake_path(GET part PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
dt_merge_sources(dt_trainers)

if(DT_BUILD_TESTS)
  # For the linter. The tests build it against the installed package.
  add_executable(embed_example EXCLUDE_FROM_ALL embed/main.cpp)
  target_link_libraries(embed_example PRIVATE dt::dt)
  dt_target(embed_example PCH)
endif()
