#pragma once

#include <ATen/core/Tensor.h>

#include <condition_variable>
#include <cstdint>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "offload/device.h"
#include "partition/layout.h"
#include "runtime/paging/paged_storage.h"

namespace dt::runtime {

using partition::Range;

struct Parameter {
  at::Tensor tensor;
  /// Its elements of the bucket.
  Range range;
  /// Those of the bucket as operators see it. The same, but see Note [Weights in fp8].
  Range place;
  bool fp8 = false;
  c10::intrusive_ptr<PagedStorage> storage;
};

/// Keeps readers out of a bucket's home while an update changes it. See Note [Issued and done].
class Gate {
 public:
  /// The gate opens when the last owner of its change lets go, however that happens.
  struct Change {
    /// Where the change is device work, its end.
    offload::Fence done;
    /// Where it is host work, its end by the HostClock.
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

/// The fp32 values behind a trained bucket. Ranges lie within the rank's share, and tensors are on the CPU.
class Masters {
 public:
  [[nodiscard]] virtual at::Tensor read(Range range) const = 0;
  /// Sets the weights too, and has ended on the device when it returns.
  virtual void write(Range range, const at::Tensor& values) = 0;

 protected:
  ~Masters() = default;
};

/// A home on a disk.
class Backing {
 public:
  Backing() = default;
  virtual ~Backing() = default;
  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;

  /// Fills a flat CPU tensor of the bucket's type with its share, or with one parameter. Any thread may call it.
  virtual void read(Range range, const at::Tensor& into) const = 0;
};

/// Parameters of one type that travel as one flat run, and the home of this rank's share of them.
///
/// Note [In place on the CPU]
/// Where the device is the CPU, a home in host memory is as good a place for operators as any, so nothing travels. The
/// ranks of one machine map their slices side by side, and a gather is then only a barrier behind each rank's gate.
/// No rank's update can overtake another's reading: it follows a joint task, which a rank joins only once it has
/// evicted the bucket, and an operator on the CPU has ended when it returns.
struct Bucket {
  int id = 0;
  /// After its first parameter.
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::int64_t numel = 0;
  /// As operators see it. The same, but see Note [Weights in fp8].
  at::ScalarType paged_type = at::kFloat;
  std::int64_t paged_numel = 0;
  std::vector<Parameter> parameters;
  /// The other ranks do not know of it.
  bool alone = false;

  /// What this rank's home holds: its slice, or the whole.
  Range share;
  /// The part of the share that this rank writes. Smaller only where a machine's ranks map the same home.
  Range owned;
  /// The share in host memory. Where there is one, it is the original.
  at::Tensor host;
  /// The share on a disk, in place of `host`.
  std::shared_ptr<const Backing> backing;
  /// The share on the device: the original, or else a copy of `host` as of `device_version`.
  at::Tensor device;
  std::int64_t device_version = -1;
  /// The share's fp32 masters on the device, where it has no other home. A fetch rounds them, and crosses no link.
  at::Tensor unrounded;
  /// A place of its own for the whole bucket on the device, of which `device` is then a part. Without one it is paged.
  at::Tensor permanent;
  /// `host` is that place, or this rank's slice of it. See Note [In place on the CPU].
  bool in_place = false;
  /// Null for a frozen bucket.
  Masters* masters = nullptr;
  Gate gate;
  /// Where valid, a checkpoint is reading the share, and nothing may change it before this is ready.
  std::shared_future<void> saved;

  void await_saved() const {
    if (saved.valid()) {
      saved.wait();
    }
  }

  [[nodiscard]] bool sliced() const { return share.size() != numel; }
  [[nodiscard]] std::int64_t bytes() const { return numel * static_cast<std::int64_t>(c10::elementSize(dtype)); }
  [[nodiscard]] std::int64_t share_bytes() const {
    return share.size() * static_cast<std::int64_t>(c10::elementSize(dtype));
  }
  [[nodiscard]] std::int64_t paged_bytes() const {
    return paged_numel * static_cast<std::int64_t>(c10::elementSize(paged_type));
  }
  [[nodiscard]] bool has_fp8() const { return dtype != paged_type; }
  /// Undefined where the home is on a disk, or is `unrounded`.
  [[nodiscard]] const at::Tensor& original() const { return host.defined() ? host : device; }
  /// The part of a share-sized tensor that holds `range`.
  [[nodiscard]] at::Tensor part(const at::Tensor& of_share, Range range) const {
    return of_share.narrow(0, range.begin - share.begin, range.size());
  }

  /// The type of read() and write(): fp32 for a trained bucket.
  [[nodiscard]] at::ScalarType value_type() const { return masters != nullptr ? at::kFloat : dtype; }
  /// A CPU copy of part of the share, once any update has ended.
  [[nodiscard]] at::Tensor read(Range range) const;
  /// Stores what this rank owns of a parameter's flat CPU `values`: all, or whole blocks from element `first` on.
  /// Nothing may be using the home, and it is not a model's file.
  void write(const Parameter& parameter, const at::Tensor& values, std::int64_t first = 0);
};

/// The weights that fp32 masters stand for, rounded as the host update rounds them. `scratch` is like `masters`.
void round_masters(const at::Tensor& weights, const at::Tensor& masters, const at::Tensor& scratch);
[[nodiscard]] at::Tensor rounded_masters(const at::Tensor& masters, at::ScalarType dtype);

} // namespace dt::runtime
