#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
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
  /// Without this, the values are the tensor's own on rank 0.
  std::optional<StoredTensor> stored;
  /// A parameter without a group is frozen.
  std::optional<std::size_t> group;
  /// These two are from its model's options.
  bool store_as_fp8 = false;
  bool guard_addresses = true;
  /// The parameter's model has this place among those given together.
  std::size_t model = 0;
};

struct ModelInventory {
  /// Each parameter is listed once, and none that the engine already has.
  std::vector<Incoming> parameters;
  std::vector<Incoming> buffers;
  /// Whether the optimizer keeps masters for trained parameters of a type.
  std::function<bool(at::ScalarType)> keeps_masters;
  /// The other ranks take no part.
  bool alone = false;
};

/// Lists the models' tensors and checks them against their weights and groups. Changes nothing; throws InputError.
[[nodiscard]] ModelInventory take_inventory(const std::vector<TrainedModel>& models,
                                            const std::vector<ParameterGroup>& groups, at::ScalarType default_dtype);

} // namespace dt::runtime
