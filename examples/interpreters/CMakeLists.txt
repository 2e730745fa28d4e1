# By itself, since the launcher chooses a Python too, and does so before it has found LibTorch.
add_library(dt_interpreters STATIC interpreters.cpp)
target_compile_definitions(dt_interpreters PRIVATE DT_SETUP_PYTHON="${PROJECT_SOURCE_DIR}/.venv/bin/python")
dt_target_without_torch(dt_interpreters)
target_link_libraries(dt_trainers PRIVATE dt_interpreters)
