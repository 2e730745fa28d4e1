#include "runtime/paged_storage.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/InferenceMode.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "dt/empty.h"
#include "dt/resident.h"
#include "runtime/bucket.h"

namespace dt::runtime {
namespace {

using namespace std::string_view_literals;

constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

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
      storage->set_data_ptr_noswap(c10::GetAllocator(self.device().type())->allocate(storage->nbytes()));
      return false;
    }
    return building && schema.returns().size() == 1;
  }
  if (building && storage == nullptr && is_one_of(schema, kRandomInitialisers) && self.requires_grad() &&
      self.is_leaf() && covers_storage(self)) {
    PagedStorage::install(self, self.scalar_type(), self.device())->why_empty =
        "this parameter was built under dt::BuildEmpty and has no values. Give its model to the engine with Weights "
        "before using it.";
    return true;
  }
  return false;
}

/// The buckets of one operator's arguments, held until it returns.
class Acquired {
 public:
  Acquired() = default;
  ~Acquired() {
    for (const Use& use : uses_) {
      use.storage->source->release(*use.storage->bucket);
    }
  }
  Acquired(const Acquired&) = delete;
  Acquired& operator=(const Acquired&) = delete;

  void add(const c10::IValue& value, bool written) {
    if (value.isTensor()) {
      add(PagedStorage::of(value.toTensor()), written);
    } else if (value.isTensorList() || value.isOptionalTensorList()) {
      for (const c10::IValue& element : value.toListRef()) {
        add(element, written);
      }
    }
  }

  void write_back() const {
    for (const Use& use : uses_) {
      if (use.written) {
        use.storage->source->write_back(*use.storage->bucket, use.storage->parameter);
      }
    }
  }

 private:
  struct Use {
    PagedStorage* storage; // The bucket keeps it alive.
    bool written;
  };

  void add(PagedStorage* storage, bool written) {
    if (storage == nullptr) {
      return;
    }
    TORCH_CHECK(!storage->is_empty(), storage->why_empty);
    if (storage->source != nullptr) {
      if (written) { // The operator may write straight into the home.
        storage->bucket->await_saved();
      }
      storage->source->acquire(*storage->bucket);
      uses_.push_back({storage, written});
    }
  }

  c10::SmallVector<Use, 4> uses_;
};

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Acquired acquired;
  if (needs_values(op)) {
    const auto arguments = torch::jit::last(*stack, schema.arguments().size());
    if (skips_initialiser(schema, arguments)) {
      torch::jit::drop(*stack, arguments.size() - 1); // Leaves `self`, which is the result.
      return;
    }
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      acquired.add(arguments[index], writes(schema.arguments()[index]));
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
  acquired.write_back();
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
  const c10::InferenceMode ordinary_tensors(false);
  auto storage = c10::make_intrusive<PagedStorage>(parameter.numel() * c10::elementSize(dtype), device);
  const auto keys = c10::DispatchKeySet(c10::computeDispatchKey(dtype, at::kStrided, device)).add(kKey);
  const auto data = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, scalarTypeToTypeMeta(dtype));
  data.unsafeGetTensorImpl()->set_sizes_contiguous(parameter.sizes());
  parameter.set_data(data);
  return storage;
}

void PagedStorage::point_at(void* memory) {
  set_data_ptr_noswap(c10::DataPtr(memory, device()));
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

ResidentGuard::ResidentGuard(at::Tensor tensor) : tensor_(std::move(tensor)) {
  if (const auto* storage = runtime::PagedStorage::of(tensor_)) {
    TORCH_CHECK(!storage->is_empty(), storage->why_empty);
    if (storage->source != nullptr) {
      storage->source->acquire(*storage->bucket);
    }
  }
}

ResidentGuard::~ResidentGuard() {
  if (const auto* storage = runtime::PagedStorage::of(tensor_); storage != nullptr && storage->source != nullptr) {
    storage->source->release(*storage->bucket);
  }
}

} // namespace dt
