#pragma once

#include <span>

#include "examples/data/record.h"
#include "examples/diffusion/family.h"
#include "examples/training/run_record.h"

namespace dt::examples {

/// The traits that all tasks have: the base's models, the checked `records`, and the settings of the objective. The
/// denoiser binds if it is frozen, since the checkpoint then holds only what is added to it.
[[nodiscard]] Traits traits_of(const Family& family, const DiffusionOptions& options, std::span<const Record> records,
                               bool denoiser_is_frozen);

} // namespace dt::examples
