#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "examples/diffusion/options.h"

namespace dt::examples {

struct ValidationCase {
  std::string prompt;
  std::filesystem::path image;
};

struct ControlNetOptions {
  /// A new ControlNet for FLUX has so many blocks.
  std::int64_t double_layers = 0;
  std::int64_t single_layers = 0;
  /// This is the word before the extension of the saved weights, if any.
  std::string saved_variant;

  /// This is what SDXL is told of every crop.
  int crop_top = 0;
  int crop_left = 0;

  std::vector<ValidationCase> validation;
};

[[nodiscard]] boost::program_options::options_description describe_controlnet_flags();

/// Opens no file.
[[nodiscard]] ControlNetOptions read_controlnet_options(Flags& flags, DiffusionOptions& shared);

} // namespace dt::examples
