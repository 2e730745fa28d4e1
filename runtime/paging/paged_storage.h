#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <mutex>
#include <string>

#include "runtime/vocabulary.h"

namespace dt::runtime {

/// What stands behind managed parameters.
class PageSource {
 public:
  /// Keeps the bucket on the device, ready for the current stream, until the matching release. Calls nest.
  virtual void acquire(Bucket& bucket) = 0;
  virtual void release(Bucket& bucket) noexcept = 0;
  /// An operator is about to write to this parameter, and has not acquired it yet.
  virtual void before_write(Bucket& bucket, std::size_t parameter) = 0;
  /// An operator has written to this parameter of an acquired bucket.
  virtual void write_back(Bucket& bucket, std::size_t parameter) = 0;

 protected:
  ~PageSource() = default;
};

/// The storage of a managed or empty parameter. It keeps its size while it points at nothing.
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

  /// Replaces the parameter's data, keeping its identity and shape.
  static c10::intrusive_ptr<PagedStorage> install(const at::Tensor& parameter, at::ScalarType dtype,
                                                  c10::Device device);

  /// Puts a bucket's parameter behind the storage. See ModelOptions::guard_addresses.
  void attach(PageSource& pager, Bucket& owner, std::size_t index, bool guard_address);
  /// Says where the bucket has it on the device, if anywhere. This has no effect while it stands for a tensor.
  void point_at(void* memory);
  /// Takes its values away. An operator that reads it then throws `why`.
  void make_empty(std::string why);
  /// Gives an empty storage memory of its own.
  void allocate();
  [[nodiscard]] bool has_memory() const { return has_memory_; }
  [[nodiscard]] bool is_empty() const {
    return source == nullptr && !stands_for_.defined() && !has_memory_ && nbytes() > 0;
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

[[nodiscard]] inline PagedStorage& storage_of(const Parameter& parameter) {
  return static_cast<PagedStorage&>(*parameter.storage.unsafeGetStorageImpl()); // NOLINT(*-static-cast-downcast)
}

} // namespace dt::runtime
