target_sources(dt PRIVATE contents.cpp manifest.cpp reader.cpp restore.cpp save.cpp staging.cpp)

pkg_check_modules(DT_CHECKPOINT_XXHASH REQUIRED IMPORTED_TARGET GLOBAL libxxhash)
target_link_libraries(dt PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> PkgConfig::DT_CHECKPOINT_XXHASH)
