target_sources(dt_trainers PRIVATE
  cache.cpp
  dataset.cpp
  digest.cpp
  encoding.cpp)

pkg_check_modules(DT_XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash)
target_link_libraries(dt_trainers PRIVATE PkgConfig::DT_XXHASH)
