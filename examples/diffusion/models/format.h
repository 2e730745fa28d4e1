#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "dt/weights.h"

namespace dt::diffusion {

inline constexpr const char* kDiffusersStem = "diffusion_pytorch_model";
inline constexpr const char* kTransformersStem = "model";

/// From a parameter's name to another key that files may hold it under. May be unset.
using Alias = std::function<std::string(const std::string&)>;

/// How a model is kept in a folder.
struct Format {
  /// The text of config.json.
  std::string config;
  /// The weight file's name, up to the variant and the extension.
  std::string stem;
  Alias alias;
};

struct ParameterShape {
  std::string name;
  std::vector<std::int64_t> shape;
};

/// All that the folder's weight files hold: the variant's files, or else the plain ones. Throws InputError.
[[nodiscard]] Weights open_files(const std::filesystem::path& folder, const std::string& stem,
                                 const std::string& variant);

/// The tensors for exactly these parameters, in their order. The InputError has a line for each file at fault.
[[nodiscard]] Weights select_parameters(const Weights& files, const std::vector<ParameterShape>& parameters,
                                        const Alias& alias, const std::filesystem::path& source);

/// The tensors that `folder` holds for exactly these parameters, in their order.
[[nodiscard]] Weights open_folder(const Format& format, const std::vector<ParameterShape>& parameters,
                                  const std::filesystem::path& folder, const std::string& variant);

void save_folder(const Format& format, const Weights& weights, const std::filesystem::path& folder,
                 const std::string& variant, const SaveOptions& options);

} // namespace dt::diffusion
