#include "runtime/paging/paged_storage.h"

#include <c10/util/accumulate.h>

#include <utility>

#include "dt/resident.h"
#include "runtime/paging/write_set.h"

namespace dt::runtime {
namespace {

constexpr const char* kAway =
    "this parameter is managed by a dt::Engine, and has an address only while an operator uses it. To save its model, "
    "call engine.weights(model).save(path) in place of torch::save. For a kernel of your own, hold a "
    "dt::ResidentGuard.";

constexpr const char* kNoAddress =
    "this gradient or optimizer state is paged by dt, and has an address only while one of PyTorch's operators uses "
    "it. For an optimizer with kernels of its own, pass --offload_optimizer_device none. To save it, call .cpu() "
    "first.";

// Before version 2.12, LibTorch has no call that lets a storage give its address again. An explicit instantiation may
// name a private member, and this one hands it out.
bool c10::StorageImpl::* refuses_address();

template <bool c10::StorageImpl::* Member>
struct PrivateFlag {
  friend bool c10::StorageImpl::* refuses_address() { return Member; }
};
template struct PrivateFlag<&c10::StorageImpl::throw_on_immutable_data_ptr_>;

} // namespace

PagedStorage::PagedStorage(std::size_t bytes, c10::Device device)
    : StorageImpl(use_byte_size_t{}, static_cast<std::int64_t>(bytes), c10::DataPtr(nullptr, device),
                  /*allocator=*/nullptr, /*resizable=*/false) {}

PagedStorage* PagedStorage::of(const at::Tensor& tensor) {
  if (!tensor.key_set().has(kPagingKey) || !tensor.has_storage()) {
    return nullptr;
  }
  return dynamic_cast<PagedStorage*>(tensor.storage().unsafeGetStorageImpl());
}

at::Tensor PagedStorage::make_tensor(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device,
                                     std::optional<at::IntArrayRef> strides) {
  install_operator_hook();
  const c10::InferenceMode ordinary_tensors(false);
  c10::Storage storage(
      c10::make_intrusive<PagedStorage>(c10::multiply_integers(sizes) * c10::elementSize(dtype), device));
  const auto keys = c10::DispatchKeySet(c10::computeDispatchKey(dtype, at::kStrided, device)).add(kPagingKey);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, scalarTypeToTypeMeta(dtype));
  if (strides) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, *strides);
  } else {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  return tensor;
}

c10::intrusive_ptr<PagedStorage> PagedStorage::install(const at::Tensor& tensor, at::ScalarType dtype,
                                                       c10::Device device, std::optional<at::IntArrayRef> strides) {
  const c10::InferenceMode ordinary_tensors(false);
  tensor.set_data(make_tensor(tensor.sizes(), dtype, device, strides));
  return c10::intrusive_ptr<PagedStorage>::reclaim_copy(of(tensor));
}

void PagedStorage::set_memory(c10::DataPtr memory) {
  has_memory_ = memory.get() != nullptr;
  this->*refuses_address() = false;
  set_data_ptr_noswap(std::move(memory));
  if (!has_memory_ && guard_address_ && nbytes() > 0) {
    release_data_and_set_meta_custom_data_ptr_error_msg_(is_empty() ? why_empty_
                                                                    : (source != nullptr ? kAway : kNoAddress));
  }
}

void PagedStorage::attach(PageSource& pager, Bucket& owner, std::size_t index, bool guard_address) {
  source = &pager;
  bucket = &owner;
  parameter = index;
  guard_address_ = guard_address;
  set_memory(nullptr);
}

void PagedStorage::attach(std::shared_ptr<Slot> home) {
  slot = std::move(home);
  guard_address_ = true;
  set_memory(nullptr);
}

void PagedStorage::leave_home() {
  if (!slot) {
    return;
  }
  const PlainTensors plain;
  at::Tensor values = stands_for_.defined() ? stands_for_.cpu() : slot->load();
  make_empty({});
  const at::ScalarType dtype = values.scalar_type();
  stand_for(std::move(values), dtype);
}

void PagedStorage::allocate() {
  set_memory(c10::GetAllocator(device().type())->allocate(nbytes()));
}

void PagedStorage::point_at(void* memory) {
  if (!stands_for_.defined()) {
    set_memory(memory);
  }
}

void PagedStorage::make_empty(std::string why) {
  const std::scoped_lock lock(mutex_);
  why_empty_ = std::move(why);
  source = nullptr;
  bucket = nullptr;
  if (const auto left = std::move(slot); left && left->writes != nullptr) {
    left->writes->discard(*left);
  }
  stands_for_.reset();
  has_memory_ = false;
  set_memory(nullptr);
}

void PagedStorage::stand_for(at::Tensor original, at::ScalarType dtype, at::Tensor converted) {
  const std::scoped_lock lock(mutex_);
  TORCH_CHECK(stand_in_holds_ == 0,
              "a dt::ResidentGuard of a parameter that was written is still alive. End it first.");
  stands_for_ = std::move(original);
  dtype_ = dtype;
  converted_ = std::move(converted);
  set_memory(converted_.defined() ? converted_.data_ptr() : nullptr);
}

void PagedStorage::hold() {
  TORCH_CHECK(!is_empty(), why_empty_);
  const std::scoped_lock lock(mutex_);
  if (stands_for_.defined() || (source == nullptr && slot)) {
    if (!converted_.defined()) {
      const PlainTensors plain;
      converted_ = stands_for_.defined() ? stands_for_.to(device(), dtype_) : slot->load().to(device());
      set_memory(converted_.data_ptr());
    }
    ++stand_in_holds_;
  } else if (source != nullptr) {
    source->acquire(*bucket);
    ++bucket_holds_;
  }
}

void PagedStorage::let_go() noexcept {
  const std::scoped_lock lock(mutex_);
  if (stand_in_holds_ > 0) {
    --stand_in_holds_;
  } else if (bucket_holds_ > 0) {
    --bucket_holds_;
    if (source != nullptr) {
      source->release(*bucket);
    }
  }
  if (stand_in_holds_ + bucket_holds_ == 0 && converted_.defined()) {
    // A copy that has been written to is a tensor of its own, and keeps its address.
    set_memory(!slot && converted_.is_same(stands_for_) && writes > 0 ? converted_.data_ptr() : nullptr);
    converted_.reset();
  }
}

void PagedStorage::write_back() {
  ++writes;
  if (!stands_for_.defined()) {
    if (source != nullptr) {
      source->write_back(*bucket, parameter);
    }
  } else if (!slot) { // A written copy no longer follows its original.
    stands_for_ = converted_;
  } else if (!converted_.is_same(stands_for_)) {
    stands_for_.copy_(converted_);
  }
}

} // namespace dt::runtime

namespace dt {

bool is_paged(const at::Tensor& tensor) {
  return runtime::PagedStorage::of(tensor) != nullptr;
}

ResidentGuard::ResidentGuard(at::Tensor tensor) : tensor_(std::move(tensor)) {
  if (auto* storage = runtime::PagedStorage::of(tensor_)) {
    storage->hold();
  }
}

ResidentGuard::~ResidentGuard() {
  if (auto* storage = runtime::PagedStorage::of(tensor_)) {
    storage->let_go();
  }
}

} // namespace dt
