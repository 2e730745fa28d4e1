# dt_merge_sources(<target>)
#
# Compiles the sources that the target has so far as one unit for each folder, so their private names must differ. Most
# of a single source's time goes into the same headers and templates as its neighbours'. CMake's own unity build names
# sources by their absolute paths, with which ccache finds nothing in another copy of the project.
function(dt_merge_sources target)
  if(NOT DT_MERGE_SOURCES)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  set(folders "")
  set(compiled "")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    get_source_file_property(dependencies ${source} OBJECT_DEPENDS)
    if(dependencies) # A unit would not have them.
      list(APPEND compiled ${source})
      continue()
    endif()
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    cmake_path(GET source PARENT_PATH folder)
    list(APPEND folders ${folder})
    string(APPEND includes_${folder} "#include \"${source}\"\n")
  endforeach()
  list(REMOVE_DUPLICATES folders)
  foreach(folder IN LISTS folders)
    set(unit ${PROJECT_BINARY_DIR}/merged/${folder}/${target}.cpp)
    file(CONFIGURE OUTPUT ${unit} CONTENT "${includes_${folder}}" @ONLY)
    list(APPEND compiled ${unit})
  endforeach()
  set_target_properties(${target} PROPERTIES SOURCES "${compiled}")
  # GCC takes an included source for a header, whose private types would differ between its users.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
