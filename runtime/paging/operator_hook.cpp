// The fallback through which every operator on a paged tensor passes. See Note [Paging at the dispatcher].

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "dt/empty.h"
#include "offload/shortage.h"
#include "runtime/paging/write_set.h"

namespace dt::runtime {
namespace {

using namespace std::string_view_literals;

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
constexpr std::array kZeroing{"aten::zero_"sv, "aten::_foreach_zero_"sv};
/// These do the same to each place of their lists.
constexpr std::array kListPrefixes{"aten::_foreach_"sv, "aten::_amp_foreach_"sv, "aten::_fused_ada"sv,
                                   "aten::_fused_sgd"sv};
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

/// Handles an in-place operator on a parameter that is, or should become, empty. Returns whether to skip it.
bool skips_initialiser(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  if (arguments.empty() || !arguments[0].isTensor() || !writes(schema.arguments()[0])) {
    return false;
  }
  const at::Tensor& self = arguments[0].toTensor();
  const bool building = c10::impl::tls_is_dispatch_key_included(kPagingKey) && WriteSet::in_lockstep() == nullptr;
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
    const auto storage = PagedStorage::install(copy, copy.scalar_type(), copy.device(), converted.strides());
    storage->stand_for(original.tensor_data(), copy.scalar_type(), converted);
    held.add(*storage, /*written=*/false);
  }
}

/// Calls an operator on lists once for each of their places, so that its tensors need not be on the device together.
/// Returns false, and does nothing, for any other operator.
bool split_lists(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto given = torch::jit::last(stack, schema.arguments().size());
  if (given.empty() || !given[0].isTensorList() || given[0].toListRef().size() < 2 || schema.returns().size() > 1 ||
      std::ranges::none_of(kListPrefixes, [&](std::string_view prefix) { return schema.name().starts_with(prefix); })) {
    return false;
  }
  const std::size_t length = given[0].toListRef().size();
  const auto is_uneven = [&](const c10::IValue& value) {
    return value.isList() && !value.toListRef().empty() && value.toListRef().size() != length;
  };
  if (std::ranges::any_of(given, is_uneven)) { // The operator names the mistake.
    return false;
  }
  const torch::jit::Stack arguments = torch::jit::pop(stack, given.size());
  c10::List<at::Tensor> results;
  for (std::size_t place = 0; place < length; ++place) {
    torch::jit::Stack call;
    for (const c10::IValue& argument : arguments) {
      if (argument.isList() && !argument.toListRef().empty()) {
        const c10::impl::GenericList one(argument.toList().elementType());
        one.push_back(argument.toListRef()[place]);
        call.emplace_back(one);
      } else if (argument.isTensor() && schema.arguments()[call.size()].name() == "scalars") {
        call.emplace_back(argument.toTensor().narrow(0, static_cast<std::int64_t>(place), 1));
      } else {
        call.push_back(argument);
      }
    }
    op.callBoxed(call);
    if (!schema.returns().empty()) {
      results.push_back(call.back().toTensorList().get(0));
    }
  }
  if (!schema.returns().empty()) {
    stack.emplace_back(std::move(results));
  }
  return true;
}

/// Clearing a gradient is so common that it must not cost a copy. Returns whether the operator has been seen to.
bool clears_in_place(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments, PagedStorage& storage) {
  if (!storage.slot || storage.slot->writes == nullptr || !is_one_of(schema, kZeroing) ||
      !covers_storage(arguments[0].isTensor() ? arguments[0].toTensor() : arguments[0].toListRef()[0].toTensor()) ||
      !storage.slot->clear()) {
    return false;
  }
  storage.slot->writes->discard(*storage.slot);
  storage.stand_for({}, storage.slot->dtype);
  return true;
}

void run_paged(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack, bool outermost) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::DispatchKeySet rest = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kPagingKey);
  if (!needs_values(op)) {
    op.redispatchBoxed(rest, stack);
    return;
  }
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  if (skips_initialiser(schema, arguments)) {
    torch::jit::drop(*stack, arguments.size() - 1); // Leaves `self`, which is the result.
    return;
  }
  c10::SmallVector<TensorUse, 4> uses;
  WriteSet* write_set = nullptr;
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    for_each_paged(arguments[index], [&](PagedStorage& storage) {
      uses.push_back({&storage, writes(schema.arguments()[index])});
      write_set = write_set == nullptr && storage.slot ? storage.slot->writes : write_set;
    });
  }
  if (uses.size() == 1 && uses[0].written && clears_in_place(schema, arguments, *uses[0].storage)) {
    torch::jit::drop(*stack, 1 - schema.returns().size());
    return;
  }
  Held* const outer = std::exchange(under_autocast(), nullptr);
  const auto restore = c10::make_scope_exit([outer] { under_autocast() = outer; });
  if (outermost && write_set != nullptr) {
    write_set->make_room(uses);
  }
  std::ranges::for_each(uses, route);
  Held held;
  for (const TensorUse& use : uses) {
    held.add(*use.storage, use.written);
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

/// The weight cache cannot give way while the operator holds weights in it. So one that changes none of its arguments
/// lets go of them, and starts again.
void run_outermost(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const std::size_t below = stack->size() - arguments.size();
  const c10::SmallVector<c10::IValue, 8> kept(arguments.begin(), arguments.end());
  try {
    operator_can_repeat() = true;
    const auto leave = c10::make_scope_exit([] { operator_can_repeat() = false; });
    run_paged(op, keys, stack, /*outermost=*/true);
    return;
  } catch (const c10::OutOfMemoryError&) {
    if (!offload::relieve(0)) {
      throw;
    }
  }
  ++operators_repeated();
  stack->resize(below);
  stack->insert(stack->end(), kept.begin(), kept.end());
  run_paged(op, keys, stack, /*outermost=*/true);
}

void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  if (split_lists(op, *stack)) {
    return;
  }
  const bool outermost = Nested::is_outermost();
  WriteSet* const lockstep = outermost ? WriteSet::in_lockstep() : nullptr;
  const Nested nested;
  if (lockstep != nullptr) {
    lockstep->page_out_results();
  }
  if (outermost && lockstep == nullptr && !op.schema().is_mutable()) {
    run_outermost(op, keys, stack);
  } else {
    run_paged(op, keys, stack, outermost);
  }
  const auto& returns = op.schema().returns();
  for (std::size_t index = 0; lockstep != nullptr && index < returns.size(); ++index) {
    const c10::IValue& result = torch::jit::peek(*stack, index, returns.size());
    if (result.isTensor()) {
      lockstep->note_result(result.toTensor());
    } else if (result.isTensorList() && !result.toListRef().empty()) {
      lockstep->note_result(result.toListRef().front().toTensor()); // split_lists() leaves lists of one.
    }
  }
}

} // namespace

void route(const TensorUse& use) {
  PagedStorage& storage = *use.storage;
  if (storage.slot && storage.slot->writes != nullptr && storage.slot->writes->check_out(use)) {
    return;
  }
  if (use.written && storage.source != nullptr) {
    storage.source->before_write(*storage.bucket, storage.parameter);
  } else if (use.written) { // Its engine has ended, if it has a home at all.
    storage.leave_home();
  }
}

bool& operator_can_repeat() {
  thread_local bool can = false;
  return can;
}

std::int64_t& operators_repeated() {
  thread_local std::int64_t count = 0;
  return count;
}

// The hook comes with the first paged tensor, so that merely linking dt changes nothing. It stays, since parameters may
// outlive any engine.
void install_operator_hook() {
  static const torch::Library* const kLibrary = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "_", kPagingKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
    return library;
  }();
  static_cast<void>(kLibrary);
}

} // namespace dt::runtime

namespace dt {

BuildEmpty::BuildEmpty() : nested_(c10::impl::tls_is_dispatch_key_included(runtime::kPagingKey)) {
  runtime::install_operator_hook();
  c10::impl::tls_set_dispatch_key_included(runtime::kPagingKey, true);
}

BuildEmpty::~BuildEmpty() {
  c10::impl::tls_set_dispatch_key_included(runtime::kPagingKey, nested_);
}

} // namespace dt
