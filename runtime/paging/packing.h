#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/bucket.h"

// Between a parameter's values and the form in which its bucket keeps and moves them.
//
// Note [Weights in fp8]
// A bucket with a parameter in fp8 is a run of bytes, which is sliced, gathered and uploaded like any other, and then
// widened into its place on the device. Such a parameter is a float8_e4m3fn code for each element, padded to whole
// blocks of 256, and then a scale for each block, in the type that it computes in. A scale is a power of two, so
// widening rounds nothing, and packing what was widened changes nothing. The other parameters keep their bytes.
namespace dt::runtime {

/// Whether a frozen parameter is a matrix large enough to be worth keeping in fp8.
[[nodiscard]] bool suits_fp8(const at::Tensor& parameter);

/// Turns a bucket, some of whose parameters are marked `fp8`, into a run of bytes that `ranks` can slice.
void lay_out_bytes(Bucket& bucket, int ranks);

/// Gets elements of the bucket, on the CPU, in a type that may still have to be converted to the bucket's.
using PackedSink = std::function<void(Range range, const at::Tensor& packed)>;

/// Packs flat CPU `values`, of any type: a parameter's from element `first` on. They start at a block, and end at one
/// or with the parameter.
void pack(const Bucket& bucket, const Parameter& parameter, std::int64_t first, const at::Tensor& values,
          const PackedSink& sink);

/// Fills `place`, the bucket as operators see it, from its `bytes` on the same device. Allocates nothing.
void widen(const Bucket& bucket, const at::Tensor& bytes, const at::Tensor& place);

/// A parameter's flat values, from its range of the bucket.
[[nodiscard]] at::Tensor unpacked(const Bucket& bucket, const Parameter& parameter, const at::Tensor& packed);

} // namespace dt::runtime
