# By itself, since the launcher and the models read text too.
add_library(dt_text STATIC text.cpp)
target_include_directories(dt_text PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
dt_target(dt_text)
target_link_libraries(dt_trainers PUBLIC dt_text)
