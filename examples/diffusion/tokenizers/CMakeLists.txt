find_package(ICU REQUIRED COMPONENTS uc i18n)

add_library(dt_tokenizers STATIC byte_pairs.cpp character_map.cpp clip_tokenizer.cpp files.cpp pipeline.cpp settings.cpp
            text.cpp unigram_model.cpp)
# For dt/errors.h, which needs no library.
target_link_libraries(dt_tokenizers PRIVATE dt_base ICU::i18n ICU::uc nlohmann_json::nlohmann_json)
dt_target(dt_tokenizers GLUE)
dt_merge_sources(dt_tokenizers)
target_sources(dt_tokenizers PRIVATE t5_tokenizer.cpp) # It shares private names with clip_tokenizer.cpp.
