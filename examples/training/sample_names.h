#pragma once

#include <cstdint>
#include <string>

#include "examples/training/sample_order.h"
#include "examples/training/task.h"

namespace dt::examples {

/// Names the samples of the steps from `first` to `last`, which count from 1. Those that most of them share come first,
/// and past `most` they are only counted.
[[nodiscard]] std::string name_samples(const Task& task, SampleOrder& order, std::int64_t global_batch,
                                       std::int64_t first, std::int64_t last, std::size_t most);

/// Changes when a sample is added, removed or renamed, but not when the data set moves to another folder.
[[nodiscard]] std::string digest_of_samples(const Task& task);

} // namespace dt::examples
