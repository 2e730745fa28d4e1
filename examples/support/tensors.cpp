#include "examples/support/tensors.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cmath>

#include "dt/errors.h"

namespace dt::examples {

std::int64_t bytes_of(const Weights& weights, std::optional<at::ScalarType> dtype) {
  std::int64_t bytes = 0;
  for (const std::string& name : weights.names()) {
    const StoredTensor& tensor = weights.at(name);
    bytes += bytes_of(c10::multiply_integers(tensor.shape), dtype.value_or(tensor.dtype));
  }
  return bytes;
}

std::string first_non_finite(const Weights& weights) {
  constexpr std::int64_t kWidenedAtOnce = 1 << 20;
  for (const std::string& name : weights.names()) {
    for (const at::Tensor& piece : weights.at(name).read().flatten().split(kWidenedAtOnce)) {
      const auto [least, most] = piece.to(at::kFloat).aminmax();
      if (!std::isfinite(least.item<float>()) || !std::isfinite(most.item<float>())) {
        return name;
      }
    }
  }
  return {};
}

Tensors stack(const std::vector<Tensors>& examples) {
  Tensors batch;
  for (const auto& named : examples.at(0)) {
    std::vector<at::Tensor> rows(examples.size());
    std::ranges::transform(examples, rows.begin(), [&](const Tensors& example) { return example.at(named.first); });
    batch[named.first] = at::stack(rows);
  }
  return batch;
}

Tensors concatenate(Tensors first, const Tensors& second) {
  for (auto& [name, tensor] : first) {
    tensor = at::cat({tensor, second.at(name)});
  }
  return first;
}

at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  if (device.is_cpu()) {
    return tensor;
  }
  // A copy from pageable memory would wait for the stream. LibTorch keeps the pinned block until it has been read.
  return tensor.contiguous().pin_memory().to(device, tensor.scalar_type(), /*non_blocking=*/true);
}

Tensors upload(Tensors tensors, at::Device device) {
  for (auto& [name, tensor] : tensors) {
    if (!name.starts_with(kOnHost)) {
      tensor = upload(tensor, device);
    }
  }
  return tensors;
}

Noise::Noise(std::uint64_t seed) : generator_(at::make_generator<at::CPUGeneratorImpl>(seed)) {}

at::Tensor Noise::normal(at::IntArrayRef shape) {
  return at::randn(shape, generator_);
}

double Noise::normal() {
  return at::randn({1}, generator_).item<double>();
}

double Noise::uniform() {
  return at::rand({1}, generator_).item<double>();
}

std::int64_t Noise::below(std::int64_t count) {
  return at::randint(count, {1}, generator_).item<std::int64_t>();
}

at::Tensor to_tensor(const Image& image) {
  const at::Tensor bytes = at::empty({image.height, image.width, Image::kChannels}, at::kByte);
  std::ranges::copy(image.pixels, bytes.data_ptr<std::uint8_t>());
  return bytes.permute({2, 0, 1}).contiguous().to(at::kFloat).div_(255).mul_(2).sub_(1);
}

Image to_image(const at::Tensor& pixels) {
  const at::Tensor values = pixels.cpu().to(at::kFloat);
  if (!values.isfinite().all().item<bool>()) {
    throw InputError(
        "the model drew an image whose pixels are not finite. Look for NaN in its weights, those of the VAE's decoder "
        "among them. If it computes in fp16, try bf16.");
  }
  const at::Tensor levels = values.div(2).add_(0.5).clamp_(0, 1).mul_(255).round_();
  const at::Tensor bytes = levels.to(at::kByte).permute({1, 2, 0}).contiguous();
  Image image(static_cast<int>(pixels.size(2)), static_cast<int>(pixels.size(1)));
  std::copy_n(bytes.data_ptr<std::uint8_t>(), image.pixels.size(), image.pixels.begin());
  return image;
}

} // namespace dt::examples
