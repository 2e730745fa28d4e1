#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/vocabulary.h"

namespace dt::runtime {

class PagedStorage;
class Slot;

/// See Note [Paging at the dispatcher].
inline constexpr c10::DispatchKey kPagingKey = c10::DispatchKey::DeferredInit;

/// One of an operator's arguments.
struct TensorUse {
  PagedStorage* storage = nullptr;
  bool written = false;
};

/// While one lives, this thread's operators are part of another's work, and not the program's own.
class Nested {
 public:
  Nested() { ++depth(); }
  ~Nested() { --depth(); }
  Nested(const Nested&) = delete;
  Nested& operator=(const Nested&) = delete;

  [[nodiscard]] static bool is_outermost() { return depth() == 0; }

 private:
  static int& depth() {
    thread_local int count = 0;
    return count;
  }
};

/// While it lives, the tensors that dt makes for itself are neither inference tensors nor part of a graph.
struct PlainTensors {
  Nested nested;
  c10::InferenceMode no_inference{false};
  c10::NoGradGuard no_grad;
};

/// What stands behind managed parameters.
class PageSource {
 public:
  /// Gives the parameter a new paged storage. See ModelOptions::guard_addresses.
  virtual void attach(Bucket& bucket, std::size_t parameter, bool guard_address) = 0;
  /// Keeps the bucket on the device, ready for the current stream, until the matching release. Calls nest.
  virtual void acquire(Bucket& bucket) = 0;
  virtual void release(Bucket& bucket) noexcept = 0;
  /// An operator is about to write to this parameter in its bucket, and has not acquired it yet.
  virtual void before_write(Bucket& bucket, std::size_t parameter) = 0;
  /// An operator has written to this parameter of an acquired bucket.
  virtual void write_back(Bucket& bucket, std::size_t parameter) = 0;

 protected:
  ~PageSource() = default;
};

/// The storage of a paged tensor or an empty parameter. It keeps its size while it points at nothing.
///
/// Note [Paging at the dispatcher]
/// Tensors over this storage carry DispatchKey::DeferredInit, which ranks above autograd, and which their views and
/// the copies saved for backward inherit. A fallback on that key acquires the buckets of an operator's arguments, so
/// paging needs no hook in any module and sees a weight wherever it is used.
///
/// Note [Autocast's copies]
/// Autocast converts a weight for an operator, and both its cache and autograd keep that copy: together, the whole
/// model on the device. So the copy gets a paged storage too, which stands for the weight and is converted anew for
/// each use.
class PagedStorage final : public c10::StorageImpl {
 public:
  PagedStorage(std::size_t bytes, c10::Device device);

  /// Null if the tensor has an ordinary storage.
  [[nodiscard]] static PagedStorage* of(const at::Tensor& tensor);

  /// Makes a tensor over a new, empty storage. It is contiguous unless `strides` are given.
  [[nodiscard]] static at::Tensor make_tensor(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device,
                                              std::optional<at::IntArrayRef> strides = std::nullopt);
  /// Replaces the tensor's data by that of make_tensor(), keeping its identity and shape.
  static c10::intrusive_ptr<PagedStorage> install(const at::Tensor& tensor, at::ScalarType dtype, c10::Device device,
                                                  std::optional<at::IntArrayRef> strides = std::nullopt);

  /// Puts a bucket's parameter behind the storage. See ModelOptions::guard_addresses.
  void attach(PageSource& pager, Bucket& owner, std::size_t index, bool guard_address);
  /// Puts a tensor that is no weight behind the storage.
  void attach(std::shared_ptr<Slot> home);
  /// Takes a copy of its values into host memory, and from then on has no home.
  void leave_home();
  /// Says where the bucket has it on the device, if anywhere. This has no effect while it stands for a tensor.
  void point_at(void* memory);
  /// Takes its values away. An operator that reads it then throws `why`.
  void make_empty(std::string why);
  /// Gives an empty storage memory of its own.
  void allocate();
  [[nodiscard]] bool has_memory() const { return has_memory_; }
  [[nodiscard]] bool is_empty() const {
    return source == nullptr && !slot && !stands_for_.defined() && !has_memory_ && nbytes() > 0;
  }

  /// From now on its values are those of `original`, as `dtype`, and not its bucket's. An undefined tensor ends that.
  /// `converted` is that conversion, if it exists and the storage is about to be held.
  void stand_for(at::Tensor original, at::ScalarType dtype, at::Tensor converted = {});
  [[nodiscard]] const at::Tensor& stands_for() const { return stands_for_; }

  /// Gives it memory with its values, ready for the current stream, until the matching let_go(). Calls nest.
  void hold();
  void let_go() noexcept;
  /// Keeps what an operator has written while it is held.
  void write_back();

  PageSource* source = nullptr;
  Bucket* bucket = nullptr;
  std::size_t parameter = 0;
  /// Operators read a weight in its bucket, and any other tensor from its slot. Writes go to the slot.
  std::shared_ptr<Slot> slot;
  /// Counts the writes of any rank.
  std::atomic<std::int64_t> writes = 0;

 private:
  void set_memory(c10::DataPtr memory);
  void set_memory(void* memory) { set_memory(c10::DataPtr(memory, device())); }

  std::string why_empty_;
  bool has_memory_ = false;
  bool guard_address_ = false;
  std::mutex mutex_; // Backward may run on several threads.
  at::Tensor stands_for_;
  at::ScalarType dtype_ = at::kFloat;
  at::Tensor converted_;
  int bucket_holds_ = 0;
  int stand_in_holds_ = 0;
};

[[nodiscard]] inline bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_contiguous() && tensor.nbytes() == tensor.storage().nbytes();
}

/// Decides where reads and writes of the storage go, before it is held. See Note [Writes].
void route(const TensorUse& use);

/// Whether this thread's operator will be run again if it runs out of memory, once the weight cache is gone.
[[nodiscard]] bool& operator_can_repeat();
/// Counts the operators that this thread has run again.
[[nodiscard]] std::int64_t& operators_repeated();

/// Makes every operator on a paged tensor pass through dt. The first call does so for good.
void install_operator_hook();

[[nodiscard]] inline PagedStorage& storage_of(const Parameter& parameter) {
  return static_cast<PagedStorage&>(*parameter.storage.unsafeGetStorageImpl()); // NOLINT(*-static-cast-downcast)
}

} // namespace dt::runtime
