#include "runtime/paging/paged_storage.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>

#include "dt/empty.h"
#include "dt/resident.h"

namespace dt::runtime {
namespace {

using namespace std::string_view_literals;

constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;
constexpr const char* kAway =
    "this parameter is managed by a dt::Engine, and has an address only while an operator uses it. To save its model, "
    "call engine.weights(model).save(path) in place of torch::save. For a kernel of your own, hold a "
    "dt::ResidentGuard.";

constexpr std::array kReadOnlyShape{"aten::_has_compatible_shallow_copy_type"sv,
                                    "aten::empty_like"sv,
                                    "aten::full_like"sv,
                                    "aten::new_empty"sv,
                                    "aten::new_empty_strided"sv,
                                    "aten::new_full"sv,
                                    "aten::new_ones"sv,
                                    "aten::new_zeros"sv,
                                    "aten::ones_like"sv,
                                    "aten::rand_like"sv,
                                    "aten::randn_like"sv,
                                    "aten::record_stream"sv,
                                    "aten::zeros_like"sv};
constexpr std::array kRandomInitialisers{"aten::normal_"sv, "aten::uniform_"sv};
constexpr std::array kOverwrites{"aten::copy_"sv, "aten::fill_"sv, "aten::zero_"sv};

template <std::size_t N>
bool is_one_of(const c10::FunctionSchema& schema, const std::array<std::string_view, N>& names) {
  return std::ranges::find(names, std::string_view(schema.name())) != names.end();
}

bool writes(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// An operator that only may return a view, such as reshape, copies through a nested operator, which is seen in turn.
bool needs_values(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  const bool view = !returns.empty() && returns[0].alias_info() != nullptr && !writes(returns[0]);
  return !view && !op.hasTag(at::Tag::inplace_view) && !is_one_of(op.schema(), kReadOnlyShape);
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_contiguous() && tensor.nbytes() == tensor.storage().nbytes();
}

/// Handles an in-place operator on a parameter that is, or should become, empty. Returns whether to skip it.
bool skips_initialiser(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  if (arguments.empty() || !arguments[0].isTensor() || !writes(schema.arguments()[0])) {
    return false;
  }
  const at::Tensor& self = arguments[0].toTensor();
  const bool building = c10::impl::tls_is_dispatch_key_included(kKey);
  PagedStorage* storage = PagedStorage::of(self);
  if (storage != nullptr && storage->is_empty()) {
    if (is_one_of(schema, kOverwrites) && covers_storage(self)) {
      storage->allocate();
      return false;
    }
    return building && schema.returns().size() == 1;
  }
  if (building && storage == nullptr && is_one_of(schema, kRandomInitialisers) && self.requires_grad() &&
      self.is_leaf() && covers_storage(self)) {
    PagedStorage::install(self, self.scalar_type(), self.device())
        ->make_empty(
            "this parameter was built under dt::BuildEmpty and has no values. Give its model to the engine with "
            "Weights "
            "before using it.");
    return true;
  }
  return false;
}

c10::intrusive_ptr<PagedStorage> replace_data(const at::Tensor& tensor, at::ScalarType dtype, c10::Device device,
                                              std::optional<at::IntArrayRef> strides) {
  const c10::InferenceMode ordinary_tensors(false);
  auto storage = c10::make_intrusive<PagedStorage>(tensor.numel() * c10::elementSize(dtype), device);
  const auto keys = c10::DispatchKeySet(c10::computeDispatchKey(dtype, at::kStrided, device)).add(kKey);
  const auto data = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, scalarTypeToTypeMeta(dtype));
  if (strides) {
    data.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), *strides);
  } else {
    data.unsafeGetTensorImpl()->set_sizes_contiguous(tensor.sizes());
  }
  tensor.set_data(data);
  return storage;
}

template <typename Visit>
void for_each_paged(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (PagedStorage* storage = PagedStorage::of(value.toTensor())) {
      visit(*storage);
    }
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    for (const c10::IValue& element : value.toListRef()) {
      for_each_paged(element, visit);
    }
  }
}

/// The storages of one operator's arguments, held until it returns.
class Held {
 public:
  Held() = default;
  ~Held() {
    for (const Use& use : uses_) {
      use.storage->let_go();
    }
  }
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;

  void add(PagedStorage& storage, bool written) {
    storage.hold();
    uses_.push_back({c10::intrusive_ptr<PagedStorage>::reclaim_copy(&storage), written});
  }

  void write_back() const {
    for (const Use& use : uses_) {
      if (use.written) {
        use.storage->write_back();
      }
    }
  }

 private:
  struct Use {
    c10::intrusive_ptr<PagedStorage> storage;
    bool written;
  };

  c10::SmallVector<Use, 4> uses_;
};

/// What the innermost operator holds that this thread entered under autocast.
Held*& under_autocast() {
  thread_local Held* held = nullptr; // NOLINT(misc-const-correctness): callers assign to it.
  return held;
}

bool autocast_is_on(c10::DispatchKeySet keys) {
  const c10::DispatchKeySet autocast = c10::getAutocastRelatedKeySetFromBackend(keys.highestBackendKey());
  return !autocast.empty() && !c10::impl::tls_local_dispatch_key_set().excluded_.has_any(autocast);
}

/// See Note [Autocast's copies]. Autocast turns itself off before it converts, which tells its copies from all others.
void page_copy(const at::Tensor& original, const at::Tensor& copy, Held& held) {
  if (PagedStorage::of(original) != nullptr && copy.device() == original.device() && !copy.is_inference()) {
    const at::Tensor converted = copy.tensor_data();
    const auto storage = replace_data(copy, copy.scalar_type(), copy.device(), converted.strides());
    storage->stand_for(original.tensor_data(), copy.scalar_type(), converted);
    held.add(*storage, /*written=*/false);
  }
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::DispatchKeySet rest = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey);
  if (!needs_values(op)) {
    op.redispatchBoxed(rest, stack);
    return;
  }
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  if (skips_initialiser(schema, arguments)) {
    torch::jit::drop(*stack, arguments.size() - 1); // Leaves `self`, which is the result.
    return;
  }
  Held* const outer = std::exchange(under_autocast(), nullptr);
  const auto restore = c10::make_scope_exit([outer] { under_autocast() = outer; });
  Held held;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    if (writes(schema.arguments()[index])) {
      for_each_paged(arguments[index], [](PagedStorage& storage) {
        if (storage.source != nullptr) {
          storage.source->before_write(*storage.bucket, storage.parameter);
        }
      });
    }
  }
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    for_each_paged(arguments[index],
                   [&](PagedStorage& storage) { held.add(storage, writes(schema.arguments()[index])); });
  }
  const bool autocast = autocast_is_on(keys);
  const bool converts = outer != nullptr && !autocast && schema.name() == "aten::_to_copy";
  const at::Tensor original = converts ? arguments[0].toTensor() : at::Tensor();
  under_autocast() = autocast ? &held : nullptr;
  op.redispatchBoxed(rest, stack);
  under_autocast() = nullptr;
  if (converts) {
    page_copy(original, stack->back().toTensor(), *outer);
  }
  held.write_back();
}

/// On first use, so that merely linking dt changes nothing; and for good, since parameters may outlive any engine.
void register_fallback() {
  static const torch::Library* const kLibrary = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return library;
  }();
  static_cast<void>(kLibrary);
}

} // namespace

PagedStorage::PagedStorage(std::size_t bytes, c10::Device device)
    : StorageImpl(use_byte_size_t{}, static_cast<std::int64_t>(bytes), c10::DataPtr(nullptr, device),
                  /*allocator=*/nullptr, /*resizable=*/false) {}

PagedStorage* PagedStorage::of(const at::Tensor& tensor) {
  if (!tensor.key_set().has(kKey) || !tensor.has_storage()) {
    return nullptr;
  }
  return dynamic_cast<PagedStorage*>(tensor.storage().unsafeGetStorageImpl());
}

c10::intrusive_ptr<PagedStorage> PagedStorage::install(const at::Tensor& parameter, at::ScalarType dtype,
                                                       c10::Device device) {
  register_fallback();
  return replace_data(parameter, dtype, device, std::nullopt);
}

void PagedStorage::set_memory(c10::DataPtr memory) {
  has_memory_ = memory.get() != nullptr;
  set_data_ptr_noswap(std::move(memory));
  if (has_memory_ || !guard_address_ || nbytes() == 0) {
    clear_data_ptr_access_error_msg_();
  } else {
    release_data_and_set_meta_custom_data_ptr_error_msg_(is_empty() ? why_empty_ : kAway);
  }
}

void PagedStorage::attach(PageSource& pager, Bucket& owner, std::size_t index, bool guard_address) {
  source = &pager;
  bucket = &owner;
  parameter = index;
  guard_address_ = guard_address;
  set_memory(nullptr);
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
  if (stands_for_.defined()) {
    if (!converted_.defined()) {
      const c10::NoGradGuard no_grad;
      converted_ = stands_for_.to(device(), dtype_);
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
    set_memory(nullptr);
    converted_.reset();
  }
}

void PagedStorage::write_back() {
  if (!stands_for_.defined()) {
    if (source != nullptr) {
      source->write_back(*bucket, parameter);
    }
  } else if (source == nullptr) { // A written copy no longer follows its original.
    stands_for_ = converted_;
  } else if (!converted_.is_same(stands_for_)) {
    stands_for_.copy_(converted_);
  }
}

} // namespace dt::runtime

namespace dt {

BuildEmpty::BuildEmpty() : nested_(c10::impl::tls_is_dispatch_key_included(runtime::kKey)) {
  runtime::register_fallback();
  c10::impl::tls_set_dispatch_key_included(runtime::kKey, true);
}

BuildEmpty::~BuildEmpty() {
  c10::impl::tls_set_dispatch_key_included(runtime::kKey, nested_);
}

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
