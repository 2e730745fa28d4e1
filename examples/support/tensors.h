#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dt/weights.h"
#include "examples/images/image.h"

namespace dt::examples {

using Tensors = std::map<std::string, at::Tensor>;

inline constexpr std::string_view kOnHost = "host/";

[[nodiscard]] inline std::int64_t bytes_of(std::int64_t elements, at::ScalarType dtype) {
  return elements * static_cast<std::int64_t>(c10::elementSize(dtype));
}

/// Gives the size of all the tensors, in `dtype` or else each in its own type.
[[nodiscard]] std::int64_t bytes_of(const Weights& weights, std::optional<at::ScalarType> dtype = {});

/// Reads the tensors until one holds NaN or infinity, and gives that one's name. The name is empty if none does.
[[nodiscard]] std::string first_non_finite(const Weights& weights);

/// Joins examples, name by name, along a new first dimension.
[[nodiscard]] Tensors stack(const std::vector<Tensors>& examples);

/// Joins two batches with the same names along their first dimension.
[[nodiscard]] Tensors concatenate(Tensors first, const Tensors& second);

/// Copies from the CPU without making the host wait for the device.
[[nodiscard]] at::Tensor upload(const at::Tensor& tensor, at::Device device);
/// Those whose names start with kOnHost stay where they are, so that they can be read without a wait.
[[nodiscard]] Tensors upload(Tensors tensors, at::Device device);

/// Draws what `torch.randn` draws from `torch.Generator("cpu").manual_seed(seed)`, call for call.
class Noise {
 public:
  explicit Noise(std::uint64_t seed);

  [[nodiscard]] at::Tensor normal(at::IntArrayRef shape);
  [[nodiscard]] double normal();
  /// Draws from 0 up to 1, as `torch.rand` does.
  [[nodiscard]] double uniform();
  /// Draws as `torch.randint(count, (1,))` does.
  [[nodiscard]] std::int64_t below(std::int64_t count);

 private:
  at::Generator generator_;
};

/// Gives [3, height, width] in fp32, from -1 to 1.
[[nodiscard]] at::Tensor to_tensor(const Image& image);
/// Undoes to_tensor, for a tensor of any type on any device.
/// Throws InputError for a value that is not finite, which would pass for black.
[[nodiscard]] Image to_image(const at::Tensor& pixels);

} // namespace dt::examples
