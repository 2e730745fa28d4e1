find_package(ICU REQUIRED COMPONENTS uc i18n)
pkg_check_modules(SENTENCEPIECE REQUIRED IMPORTED_TARGET GLOBAL sentencepiece)

add_library(dt_tokenizers STATIC byte_pairs.cpp character_map.cpp chunks.cpp clip_tokenizer.cpp files.cpp pipeline.cpp
            settings.cpp text.cpp)
target_link_libraries(dt_tokenizers PRIVATE dt_base dt_text ICU::i18n ICU::uc nlohmann_json::nlohmann_json
                                            PkgConfig::SENTENCEPIECE)
dt_target(dt_tokenizers GLUE)
dt_merge_sources(dt_tokenizers)
target_sources(dt_tokenizers PRIVATE t5_tokenizer.cpp) # It shares private names with clip_tokenizer.cpp.
