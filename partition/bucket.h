#pragma once

#include <ATen/core/Tensor.h>

#include <condition_variable>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "offload/home.h"
#include "partition/layout.h"

namespace dt::partition {

struct Parameter {
  at::Tensor tensor;
  /// The parameter has these elements of the bucket as operators see it.
  Range range;
  /// The storage that the tensor was given when the engine took it over.
  c10::Storage storage;
};

/// Keeps readers out of a bucket's home while an update changes it. See Note [Issued and done].
class Gate {
 public:
  /// The gate opens when the last owner of its change lets go, however that happens.
  struct Change {
    /// The end of the change, if it is work on the device.
    offload::Fence done;
    /// The end of the change by the HostClock, if it is work on the host.
    double done_at = 0;
  };

  [[nodiscard]] std::shared_ptr<Change> close();
  [[nodiscard]] bool is_open(double now) const;
  /// Waits until the gate is open, and returns the last change.
  [[nodiscard]] Change pass() const;
  /// Counts the changes.
  [[nodiscard]] std::int64_t version() const;

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable opened_;
  bool open_ = true;
  std::int64_t version_ = 0;
  Change last_;
};

// A bucket has one field for its values, and a trained one has more for its gradient and each array of its state.
inline constexpr int kValuesField = 0;
inline constexpr int kGradientField = 1;
inline constexpr int kFirstArrayField = 2;
inline constexpr int kMostFields = 16;

/// The fp32 values behind a trained bucket. Ranges lie within the rank's shard, and tensors are on the CPU.
class Masters {
 public:
  [[nodiscard]] virtual at::Tensor read(Range range) const = 0;
  /// A copy of the entries that a field other than the values has for `range`, in the type that it is kept in.
  [[nodiscard]] virtual at::Tensor read_field(int field, Range range) const = 0;
  /// Sets the weights too, and has ended on the device when it returns.
  virtual void write(Range range, const at::Tensor& values) = 0;

 protected:
  ~Masters() = default;
};

/// Parameters of one type that travel as one flat run, and the home of this rank's shard of them.
struct Bucket {
  int id = 0;
  /// A bucket is named after its first parameter.
  std::string name;
  /// These two describe the run as operators see it.
  at::ScalarType dtype = at::kFloat;
  std::int64_t numel = 0;
  std::vector<Parameter> parameters;
  bool trained = false;
  /// The other ranks do not know of this bucket.
  bool alone = false;

  /// Shards, homes and collectives count this format's elements. A trained bucket is stored as operators see it.
  offload::StoredFormat format;
  /// What this rank's home holds, which is the whole bucket unless it is sharded.
  Range shard;
  /// The part of the shard that this rank writes. It is smaller only where a machine's ranks map the same home.
  Range owned;
  std::shared_ptr<offload::Home> home;
  /// The home is host memory that could not be pinned.
  bool is_pageable = false;
  /// The optimizer's state of a trained bucket, through which its values are read and written.
  Masters* masters = nullptr;
  Gate gate;
  /// If it is valid, a checkpoint is reading the shard, and nothing may change the shard before it is ready.
  std::shared_future<void> saved;
  /// The backward that is running has updated the weights, and so must not use them again.
  bool is_spent = false;

  void await_saved() const {
    if (saved.valid()) {
      saved.wait();
    }
  }

  [[nodiscard]] bool is_sharded() const { return shard.size() != format.numel(); }
  /// Whether the shard is read into pinned memory on its way to the device.
  [[nodiscard]] bool is_staged() const { return is_pageable || home->tier() == offload::Tier::Disk; }
  [[nodiscard]] std::int64_t bytes() const { return numel * static_cast<std::int64_t>(c10::elementSize(dtype)); }
  [[nodiscard]] std::int64_t shard_bytes() const { return format.bytes_of(shard.size()); }

  /// A CPU copy of part of the shard, once any update has ended. A trained bucket's values are its fp32 masters.
  [[nodiscard]] at::Tensor read(Range range, int field = kValuesField) const;
  /// Stores what this rank owns of a parameter's flat CPU `values`: all, or whole blocks from element `first` on.
  /// Nothing may be using the home.
  void write(std::size_t parameter, const at::Tensor& values, std::int64_t first = 0);
};

} // namespace dt::partition
