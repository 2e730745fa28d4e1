set(demo_base ${CMAKE_CURRENT_SOURCE_DIR}/demo/base)
file(GLOB_RECURSE base_files CONFIGURE_DEPENDS ${demo_base}/*)
set(embedded "")
set(entries "")
foreach(path IN LISTS base_files)
  cmake_path(RELATIVE_PATH path BASE_DIRECTORY ${demo_base} OUTPUT_VARIABLE name)
  string(MAKE_C_IDENTIFIER dt_demo_${name} symbol)
  string(APPEND embedded "DT_EMBED(${symbol}, \"${path}\")\n")
  string(APPEND entries "      {\"${name}\", {${symbol}_begin, ${symbol}_end}},\n")
endforeach()
configure_file(demo/base_files.cpp.in base_files.cpp @ONLY)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/base_files.cpp TARGET_DIRECTORY dt_trainers
                            PROPERTIES OBJECT_DEPENDS "${base_files}")

target_sources(dt_trainers PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/base_files.cpp
  demo/demo.cpp demo/shapes.cpp options.cpp train_controlnet.cpp)
