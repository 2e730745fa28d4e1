#pragma once

#include <filesystem>
#include <vector>

#include "examples/diffusion/files/results.h"

namespace dt::examples {

/// Gives each of the `parts` the layers that a LoRA file, or a folder with kLoraFile, has for it. The file may have the
/// keys of diffusers, peft, kohya or ComfyUI. The layers' ranks and alphas may differ, their values are in fp32, and
/// a convolution's have four dimensions. Throws InputError unless every tensor is of such a layer.
void read_lora(const std::filesystem::path& path, const FamilySpec& family, std::vector<LoraPart>& parts);

} // namespace dt::examples
