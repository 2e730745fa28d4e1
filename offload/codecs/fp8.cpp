// A tensor in fp8 is a float8_e4m3fn code for each element, padded to whole blocks of 256, and then a scale for each
// block, in the type that the tensor computes in. A scale is a power of two, so decoding rounds nothing, and encoding
// what was decoded changes nothing.

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "offload/codec.h"

namespace dt::offload {
namespace {

/// A smaller matrix is not worth the loss of precision.
constexpr std::int64_t kLeastElements = std::int64_t{128} * 128;
constexpr float kLargestCode = 448;

/// The least power of two, of those that `dtype` has, that brings `largest` within the codes.
float scale_for(float largest, at::ScalarType dtype) {
  if (!std::isfinite(largest)) {
    return 1;
  }
  int exponent = 0;
  if (std::frexp(largest / kLargestCode, &exponent) == 0.5F) {
    --exponent;
  }
  return std::ldexp(1.0F, dtype == at::kHalf ? std::clamp(exponent, -24, 15) : std::max(exponent, -126));
}

struct Quantised {
  at::Tensor codes;
  at::Tensor scales;
};

Quantised quantise(const at::Tensor& values, at::ScalarType dtype) {
  const std::int64_t blocks = round_up(values.numel(), kAlignment) / kAlignment;
  if (values.scalar_type() == at::kFloat8_e4m3fn) {
    return {values, at::ones({blocks}, dtype)};
  }
  const at::Tensor padded = at::empty({blocks * kAlignment}, at::kFloat);
  padded.narrow(0, 0, values.numel()).copy_(values);
  padded.narrow(0, values.numel(), padded.numel() - values.numel()).zero_();
  const at::Tensor rows = padded.view({blocks, kAlignment});
  const at::Tensor scales = rows.abs().amax(1, /*keepdim=*/true);
  for (float& scale : std::span(scales.data_ptr<float>(), blocks)) {
    scale = scale_for(scale, dtype);
  }
  rows.div_(scales);
  return {padded.to(at::kFloat8_e4m3fn), scales.view({blocks}).to(dtype)};
}

class Fp8Codec final : public Codec {
 public:
  [[nodiscard]] std::int64_t encoded_bytes(std::int64_t numel, at::ScalarType dtype) const override {
    return round_up(numel, kAlignment) / kAlignment * (kAlignment + static_cast<std::int64_t>(c10::elementSize(dtype)));
  }

  /// An element and its magnitude in fp32, and its code.
  [[nodiscard]] std::int64_t working_bytes() const override { return 9; }

  void encode(const at::Tensor& values, std::int64_t first, std::int64_t numel, at::ScalarType dtype,
              const Sink& sink) const override {
    const auto [codes, scales] = quantise(values, dtype);
    sink(first, codes.view(at::kByte));
    sink(round_up(numel, kAlignment) + (first / kAlignment * scales.element_size()), scales.view(at::kByte));
  }

  /// Every CUDA GPU converts fp8 in copy_, although few can compute in it.
  void decode(const at::Tensor& bytes, const at::Tensor& into) const override {
    into.copy_(bytes.narrow(0, 0, into.numel()).view(at::kFloat8_e4m3fn));
    into.view({-1, kAlignment}).mul_(bytes.slice(0, into.numel()).view(into.scalar_type()).unsqueeze(1));
  }
};

} // namespace

const Codec* fp8_codec(const CodecRequest& request) {
  static const Fp8Codec kCodec;
  const at::Tensor& parameter = request.parameter;
  const bool suits = parameter.is_floating_point() && parameter.dim() >= 2 && parameter.numel() >= kLeastElements;
  return request.store_as_fp8 && !request.trained && suits ? &kCodec : nullptr;
}

} // namespace dt::offload
