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

/// Maps a parameter's name to another key that files may hold it under. It may be unset.
using Alias = std::function<std::string(const std::string&)>;

/// This says how a model is kept in a folder.
struct Format {
  /// This is the text of config.json, or empty for a model that is only ever read.
  std::string config;
  /// This is the weight file's name, up to the variant and the extension.
  std::string stem;
  Alias alias;
};

struct ParameterShape {
  std::string name;
  std::vector<std::int64_t> shape;
};

/// Gives the tensors for exactly these parameters, in their order. The InputError has a line for each file at fault.
[[nodiscard]] Weights select_parameters(const Weights& files, const std::vector<ParameterShape>& parameters,
                                        const Alias& alias, const std::filesystem::path& source);

void save_folder(const Format& format, const Weights& weights, const std::filesystem::path& folder,
                 const std::string& variant);

} // namespace dt::diffusion
