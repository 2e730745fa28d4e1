#include "runtime/paging/packing.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

namespace dt::runtime {
namespace {

constexpr std::int64_t kBlock = partition::kAlignment;
constexpr std::int64_t kLeastElements = 128 * 128;
constexpr float kLargestCode = 448;

std::int64_t blocks_in(std::int64_t numel) {
  return (numel + kBlock - 1) / kBlock;
}

std::int64_t width_of(const Bucket& bucket) {
  return static_cast<std::int64_t>(c10::elementSize(bucket.paged_type));
}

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
  const std::int64_t blocks = blocks_in(values.numel());
  if (values.scalar_type() == at::kFloat8_e4m3fn) {
    return {values, at::ones({blocks}, dtype)};
  }
  const at::Tensor padded = at::empty({blocks * kBlock}, at::kFloat);
  padded.narrow(0, 0, values.numel()).copy_(values);
  padded.narrow(0, values.numel(), padded.numel() - values.numel()).zero_();
  const at::Tensor rows = padded.view({blocks, kBlock});
  const at::Tensor scales = rows.abs().amax(1, /*keepdim=*/true);
  for (float& scale : std::span(scales.data_ptr<float>(), blocks)) {
    scale = scale_for(scale, dtype);
  }
  rows.div_(scales);
  return {padded.to(at::kFloat8_e4m3fn), scales.view({blocks}).to(dtype)};
}

/// `into` has whole blocks. Every CUDA GPU converts fp8 in copy_, although few can compute in it.
void widen_parameter(const Parameter& parameter, const at::Tensor& packed, const at::Tensor& into) {
  if (!parameter.fp8) {
    into.narrow(0, 0, parameter.place.size()).copy_(packed.view(into.scalar_type()));
    return;
  }
  const at::Tensor scales = packed.narrow(0, into.numel(), packed.numel() - into.numel()).view(into.scalar_type());
  into.copy_(packed.narrow(0, 0, into.numel()).view(at::kFloat8_e4m3fn));
  into.view({-1, kBlock}).mul_(scales.unsqueeze(1));
}

} // namespace

bool suits_fp8(const at::Tensor& parameter) {
  return parameter.is_floating_point() && parameter.dim() >= 2 && parameter.numel() >= kLeastElements;
}

void lay_out_bytes(Bucket& bucket, int ranks) {
  std::vector<std::int64_t> sizes;
  for (const Parameter& parameter : bucket.parameters) {
    const std::int64_t numel = parameter.place.size();
    sizes.push_back(parameter.fp8 ? blocks_in(numel) * (kBlock + width_of(bucket)) : numel * width_of(bucket));
  }
  const partition::BucketLayout layout =
      partition::lay_out(sizes, std::numeric_limits<std::int64_t>::max() / 2, ranks).front();
  bucket.dtype = at::kByte;
  bucket.numel = layout.numel;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    bucket.parameters[index].range = layout.parameters[index];
  }
}

void pack(const Bucket& bucket, const Parameter& parameter, std::int64_t first, const at::Tensor& values,
          const PackedSink& sink) {
  const auto put = [&](std::int64_t offset, const at::Tensor& packed) {
    sink({parameter.range.begin + offset, parameter.range.begin + offset + packed.numel()}, packed);
  };
  if (!bucket.has_fp8()) {
    put(first, values);
  } else if (!parameter.fp8) {
    put(first * width_of(bucket), values.to(bucket.paged_type).contiguous().view(at::kByte));
  } else {
    const auto [codes, scales] = quantise(values, bucket.paged_type);
    put(first, codes.view(at::kByte));
    put((blocks_in(parameter.place.size()) * kBlock) + (first / kBlock * width_of(bucket)), scales.view(at::kByte));
  }
}

void widen(const Bucket& bucket, const at::Tensor& bytes, const at::Tensor& place) {
  for (const Parameter& parameter : bucket.parameters) {
    widen_parameter(parameter, bytes.narrow(0, parameter.range.begin, parameter.range.size()),
                    place.narrow(0, parameter.place.begin, blocks_in(parameter.place.size()) * kBlock));
  }
}

at::Tensor unpacked(const Bucket& bucket, const Parameter& parameter, const at::Tensor& packed) {
  if (!bucket.has_fp8()) {
    return packed;
  }
  const at::Tensor values = at::empty({blocks_in(parameter.place.size()) * kBlock}, bucket.paged_type);
  widen_parameter(parameter, packed, values);
  return values.narrow(0, 0, parameter.place.size());
}

} // namespace dt::runtime
