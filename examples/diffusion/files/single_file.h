#pragma once

#include <nlohmann/json_fwd.hpp>

#include <filesystem>
#include <optional>
#include <string>

#include "examples/diffusion/files/original_keys.h"
#include "examples/diffusion/files/source.h"

namespace dt::examples {

/// Where a single file keeps a part.
struct Location {
  std::string prefix;
  Scheme scheme = Scheme::Same;
};

/// Where an export puts it.
[[nodiscard]] Location usual_location(FamilyKind family, const std::string& part);

/// One .safetensors file with a whole pipeline, or with some parts of one. Its header alone is read.
class SingleFile {
 public:
  /// Throws InputError for a pickle, and for a damaged file.
  explicit SingleFile(std::filesystem::path path);

  /// Throws InputError if the file holds no UNet or transformer of a family.
  [[nodiscard]] FamilyKind family() const;
  [[nodiscard]] bool holds(const std::string& part) const { return locate(part).has_value(); }

  /// Sets all in `config` that the part's shapes tell. Where they tell nothing and `config` has no value, the family's
  /// is added. The part may be "scheduler", which goes by the marks that other programs leave in their files.
  void describe(const std::string& part, FamilyKind family, nlohmann::json& config) const;
  /// "epsilon" or "v_prediction", or empty if the file does not say.
  [[nodiscard]] std::string stated_prediction() const;

  /// Under the model's names. Throws InputError unless the file has these parameters and no further layers.
  [[nodiscard]] Weights weights(const std::string& part, const diffusion::Model& model) const;

 private:
  [[nodiscard]] std::optional<Location> locate(const std::string& part) const;
  [[nodiscard]] Location require(const std::string& part) const;

  std::filesystem::path path_;
  Weights file_;
};

} // namespace dt::examples
