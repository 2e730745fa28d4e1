#pragma once

// These rules say which files make up a part in diffusers' layout. The same rules judge a folder and the listing of a
// Hub repository.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "examples/diffusion/files/source.h"

namespace dt::examples {

enum class PartKind : std::uint8_t { Model, Tokenizer, Scheduler };

[[nodiscard]] PartKind kind_of(const std::string& part);
/// Gives "config.json" or "scheduler_config.json".
[[nodiscard]] const char* config_name(const std::string& part);
/// Gives the name of the part's weight file, up to the variant and the extension.
[[nodiscard]] const char* stem_of(const std::string& part);

/// The names of the files directly in a folder, which may be missing.
[[nodiscard]] HubFiles files_in(const std::filesystem::path& folder);
/// Does the same for a listing. `folder` may be empty, for the top.
[[nodiscard]] HubFiles files_in(const HubFiles& listing, const std::string& folder);

[[nodiscard]] bool is_pickle(const std::filesystem::path& file);
/// Throws InputError for a pickle, which could run any code when it is read.
void refuse_pickle(const std::filesystem::path& file);

struct WeightFiles {
  std::string variant;
  /// This is one file, or an index and those of its shards that are there.
  HubFiles names;
  bool complete = false;
};

/// Gives the weights of that variant, or else the plain ones, or else those of any variant.
[[nodiscard]] std::optional<WeightFiles> find_weights(const HubFiles& names, const std::string& part,
                                                      const std::string& variant);

/// Opens the files that find_weights finds in a folder. Throws InputError.
[[nodiscard]] Weights open_files(const std::filesystem::path& folder, const std::string& part,
                                 const std::string& variant);
/// Gives the tensors there for exactly this model's parameters. Throws InputError unless each has its shape.
[[nodiscard]] Weights open_folder(const std::filesystem::path& folder, const std::string& part,
                                  const std::string& variant, const diffusion::Model& model);

[[nodiscard]] bool is_tokenizer_file(const std::string& name);
[[nodiscard]] bool has_vocabulary(const HubFiles& names);

} // namespace dt::examples
