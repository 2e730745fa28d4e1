#pragma once

// No single file has a tokenizer. But every family's CLIP has the same vocabulary, and so has every T5, so any folder
// with one of the kind will do.

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "examples/diffusion/files/source.h"

namespace dt::examples {

[[nodiscard]] SmallFiles read_tokenizer_files(const std::filesystem::path& folder);

/// Reads a folder's files for a tokenizer that may be another model's. It leaves out those of the other kind, and gives
/// the tokenizer the padding that this model was trained with.
[[nodiscard]] SmallFiles borrow_tokenizer_files(const std::filesystem::path& folder, const PartSpec& spec);

/// Opens the tokenizer that `files` make up. They were read from `folder`. Throws InputError.
[[nodiscard]] std::unique_ptr<diffusion::Tokenizer> open_tokenizer_files(const SmallFiles& files,
                                                                         const std::filesystem::path& folder,
                                                                         const PartSpec& spec,
                                                                         const std::vector<std::string>& added = {});

/// Finds a vocabulary of the right kind in `root` or a folder in it, and first in the one that has the part's name.
[[nodiscard]] std::optional<std::filesystem::path> find_vocabulary(const std::filesystem::path& root,
                                                                   const PartSpec& spec);

/// Finds one in the Hub's cache: that of the repository `home`, or else any that suits an encoder with so many `rows`
/// in its table.
[[nodiscard]] std::optional<std::filesystem::path> find_cached_vocabulary(const HubOptions& hub,
                                                                          const std::string& home, const PartSpec& spec,
                                                                          std::int64_t rows);

/// Names the least files that hold such a vocabulary.
[[nodiscard]] std::vector<std::string> vocabulary_files(const PartSpec& spec);

} // namespace dt::examples
