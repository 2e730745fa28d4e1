#pragma once

#include <cstdint>
#include <string>

#include "examples/support/flags.h"

namespace dt::examples {

/// The built-in programs stand in for these scripts of diffusers.
enum class Script : std::uint8_t {
  ControlNetFlux,
  ControlNet,
  ControlNetSdxl,
  DreamBooth,
  DreamBoothLora,
  DreamBoothLoraSdxl,
  DreamBoothLoraFlux,
};

/// Gives a name such as "train_controlnet_flux.py".
[[nodiscard]] std::string file_name(Script script);

/// Gives the flags whose defaults differ among the scripts those of this one, in place of any other script's.
void take_defaults(Script script, Flags& flags);

/// Does the same for a description, so that --help shows them.
void show_defaults(Script script, boost::program_options::options_description& all);

} // namespace dt::examples
