#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "dt/engine.h"

namespace dt::runtime {

/// A parameter or buffer that the engine is about to take over.
struct Incoming {
  at::Tensor tensor;
  std::string name;
  at::ScalarType dtype = at::kFloat;
  /// Without it, the values are the tensor's own on rank 0.
  std::optional<StoredTensor> stored;
  /// Without it, frozen.
  std::optional<std::size_t> group;
  /// Its model asks for that, which holds if it is a large frozen matrix.
  bool store_as_fp8 = false;
  /// Its model's place among those given together.
  std::size_t model = 0;
};

struct ModelInventory {
  /// Each once, and none that the engine already has.
  std::vector<Incoming> parameters;
  std::vector<Incoming> buffers;
  /// Of the optimizer that trains some of them, if any does.
  StateType state = StateType::Fp32;
  /// The other ranks take no part.
  bool alone = false;
};

/// Lists the models' tensors and checks them against their weights and groups. Changes nothing; throws InputError.
[[nodiscard]] ModelInventory survey(const std::vector<TrainedModel>& models, const std::vector<ParameterGroup>& groups,
                                    at::ScalarType default_dtype);

} // namespace dt::runtime
