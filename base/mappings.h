#pragma once

#include <dt/weights.h>

#include <optional>
#include <span>
#include <vector>

namespace dt {

/// Finds those CPU tensors that are a run of a file which this process has mapped, as loaders of safetensors leave
/// them, and that have not been written to since. The `origin` of each names its file and offset. No value is read.
[[nodiscard]] std::vector<std::optional<StoredTensor>> find_in_files(std::span<const at::Tensor> tensors);

} // namespace dt
