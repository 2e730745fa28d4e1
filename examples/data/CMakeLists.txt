target_sources(dt_trainers PRIVATE
  buckets.cpp
  cache.cpp
  captions.cpp
  check.cpp
  csv_rows.cpp
  dataset.cpp
  digest.cpp
  encoding.cpp
  folder.cpp
  json_rows.cpp
  listing.cpp
  names.cpp
  notes.cpp
  parquet.cpp
  problems.cpp
  ranks.cpp
  record.cpp
  split.cpp
  unread.cpp)

find_package(ICU REQUIRED COMPONENTS uc)
pkg_check_modules(DT_DATA REQUIRED IMPORTED_TARGET GLOBAL libxxhash yaml-cpp>=0.6)
target_link_libraries(dt_trainers PRIVATE PkgConfig::DT_DATA ${ICU_UC_LIBRARIES})

# Debian has no Apache Arrow, but the pyarrow wheel brings the C++ library and its headers.
file(GLOB wheels "${PROJECT_SOURCE_DIR}/.venv/lib/python3*/site-packages/pyarrow")
set(DT_PYARROW "" CACHE PATH "The folder of the pyarrow package, if it is not the one in .venv")
if(DT_PYARROW)
  set(wheels ${DT_PYARROW})
endif()
file(GLOB arrow_libraries "${wheels}/libparquet.so.*" "${wheels}/libarrow.so.*")
if(wheels AND arrow_libraries)
  add_executable(dt_parquet parquet_main.cpp)
  target_include_directories(dt_parquet SYSTEM PRIVATE ${wheels}/include)
  target_link_libraries(dt_parquet PRIVATE ${arrow_libraries} nlohmann_json::nlohmann_json)
  dt_target_without_torch(dt_parquet)
  # Installed with it: a user's own pyarrow, if there is one, is of another version.
  file(GLOB arrow_licenses "${wheels}-*.dist-info/licenses/*")
  set_target_properties(dt_parquet PROPERTIES INSTALL_RPATH $ORIGIN/arrow
                                              DT_ARROW_FILES "${arrow_libraries};${arrow_licenses}")
  add_dependencies(dt_trainers dt_parquet)
else()
  message(STATUS "pyarrow was not found, so this build will refuse parquet files. scripts/setup installs it.")
endif()
