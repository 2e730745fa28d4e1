#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <string>

#include "examples/diffusion/families/spec.h"
#include "examples/diffusion/models/model.h"

namespace dt::examples {

/// Whole pipelines keep their denoiser under this prefix.
inline constexpr const char* kDenoiserPrefix = "model.diffusion_model.";
/// This key shows a CLIP encoder with the keys of transformers. Files may lack its first word.
inline constexpr const char* kClipNorm = "text_model.final_layer_norm.weight";

/// Answers questions about the shapes of a part in a single file. The questions are put in diffusers' names.
class Shapes {
 public:
  Shapes(const Weights& file, Location location, std::filesystem::path path);

  [[nodiscard]] bool has(const std::string& name) const { return tensors_.contains(key(name)); }
  /// Throws InputError if the file lacks that tensor.
  [[nodiscard]] const std::vector<std::int64_t>& shape(const std::string& name) const;
  /// Gives 0, which no config allows, for a dimension that is not there.
  [[nodiscard]] std::int64_t size(const std::string& name, std::size_t dimension) const {
    return dimension < shape(name).size() ? shape(name)[dimension] : 0;
  }
  /// Gives the first dimension of `head`0`tail`, `head`1`tail` and so on, as far as they go.
  [[nodiscard]] std::vector<std::int64_t> widths(const std::string& head, const char* tail) const;
  [[nodiscard]] std::int64_t count(const std::string& head, const char* tail) const {
    return std::ssize(widths(head, tail));
  }

  [[nodiscard]] Scheme scheme() const { return location_.scheme; }
  [[nodiscard]] const Weights& tensors() const { return tensors_; }

 private:
  [[nodiscard]] std::string key(const std::string& name) const { return location_.scheme(KeyName(name), counts_).key; }

  Weights tensors_;
  Location location_;
  std::filesystem::path path_;
  BlockCounts counts_;
};

/// Sets those of the `defaults` that `config` has no value for.
void add_defaults(nlohmann::json& config, const nlohmann::json& defaults);

// Several families have these parts.

/// `usual` is the config to start from where there is none.
[[nodiscard]] PartSpec vae_spec(const nlohmann::json& usual);
/// The encoder may also have a file to itself.
[[nodiscard]] PartSpec clip_spec(std::string name, std::vector<Location> locations, std::string kohya_prefix,
                                 bool projected = false);

/// Reads the header of one .safetensors file, which holds a whole pipeline or some parts of one.
class SingleFile {
 public:
  /// Throws InputError for a pickle, and for a damaged file.
  explicit SingleFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// Throws InputError if the file holds no denoiser of a family.
  [[nodiscard]] const FamilySpec& family() const;
  [[nodiscard]] bool holds(const std::string& part) const { return locate(part) != nullptr; }
  /// Throws InputError if the file has weights in the place of a part that it does not hold, which another's would
  /// hide.
  void refuse_unknown_layout(const PartSpec& part) const;
  [[nodiscard]] Shapes shapes(const std::string& part) const { return {file_, require(part), path_}; }

  /// Does what PartSpec::describe does. The scheduler also follows the file's mark for zero terminal SNR.
  void describe(const std::string& part, const FamilySpec& family, nlohmann::json& config) const;
  [[nodiscard]] const Weights& tensors() const { return file_; }

  /// Gives a part's tensors under the model's names. Throws InputError unless the file has exactly these layers.
  [[nodiscard]] Weights weights(const std::string& part, const diffusion::Model& model) const;

 private:
  [[nodiscard]] const Location* locate(const std::string& part) const;
  [[nodiscard]] const Location& require(const std::string& part) const;

  std::filesystem::path path_;
  Weights file_;
};

} // namespace dt::examples
