#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "offload/range.h"

namespace dt::offload {

/// Takes a flat CPU tensor that belongs at `offset`.
using Sink = std::function<void(std::int64_t offset, const at::Tensor& stored)>;

/// How one tensor's values become bytes, and how those become what operators see.
class Codec {
 public:
  virtual ~Codec() = default;

  /// `dtype` is the type that operators see.
  [[nodiscard]] virtual std::int64_t encoded_bytes(std::int64_t numel, at::ScalarType dtype) const = 0;
  /// The host memory that encode() holds for each element, beside its input.
  [[nodiscard]] virtual std::int64_t working_bytes() const { return 0; }
  /// Encodes flat CPU `values` of any type. They are the elements from `first` on, of a tensor with `numel`. They start
  /// at a multiple of kAlignment, and end at one or with the tensor.
  virtual void encode(const at::Tensor& values, std::int64_t first, std::int64_t numel, at::ScalarType dtype,
                      const Sink& sink) const = 0;
  /// Fills `into`, which is on the device of `bytes` and is padded to a multiple of kAlignment. Allocates nothing.
  virtual void decode(const at::Tensor& bytes, const at::Tensor& into) const = 0;
};

/// What decides a parameter's codec.
struct CodecRequest {
  const at::Tensor& parameter;
  bool trained = false;
  bool store_as_fp8 = false;
};

/// Each file of codecs/ has one of these functions, which returns null for a request that is not for its codec.
const Codec* fp8_codec(const CodecRequest& request);

/// Asks those functions in turn. A parameter that none takes is stored in the type that operators see.
[[nodiscard]] const Codec& codec_for(const CodecRequest& request);

/// The form in which a flat run of tensors is kept, sharded and moved.
///
/// Where no tensor has a codec of its own, that is the run as operators see it. Otherwise it is a run of bytes, which
/// is gathered and uploaded like any other, and is then decoded into its place on the device.
class StoredFormat {
 public:
  struct Member {
    /// The tensor has these elements of the run as operators see it.
    Range seen;
    const Codec* codec = nullptr;
  };

  StoredFormat() = default;
  /// Operators see `numel` elements of `dtype`. The stored run is padded so that it can be cut into `shards`.
  StoredFormat(std::vector<Member> members, at::ScalarType dtype, std::int64_t numel, int shards);

  [[nodiscard]] bool is_encoded() const { return encoded_; }
  [[nodiscard]] at::ScalarType dtype() const { return encoded_ ? at::kByte : seen_type_; }
  [[nodiscard]] std::int64_t numel() const { return numel_; }
  [[nodiscard]] std::int64_t bytes_of(std::int64_t elements) const;
  [[nodiscard]] std::int64_t bytes() const { return bytes_of(numel_); }
  [[nodiscard]] const Member& member(std::size_t index) const { return members_[index]; }
  /// A tensor's elements of the stored run.
  [[nodiscard]] Range range_of(std::size_t index) const { return ranges_[index]; }

  /// Like Codec::encode, with offsets in the stored run. What `sink` gets may still have to be converted to dtype().
  void encode(std::size_t index, std::int64_t first, const at::Tensor& values, const Sink& sink) const;
  /// Fills `seen` from the `stored` run, which is encoded and on the same device.
  void decode(const at::Tensor& stored, const at::Tensor& seen) const;
  /// A tensor's flat values, from its range of the stored run on the CPU.
  [[nodiscard]] at::Tensor decoded(std::size_t index, const at::Tensor& stored) const;

 private:
  std::vector<Member> members_;
  std::vector<Range> ranges_;
  at::ScalarType seen_type_ = at::kFloat;
  std::int64_t numel_ = 0;
  bool encoded_ = false;
};

} // namespace dt::offload
