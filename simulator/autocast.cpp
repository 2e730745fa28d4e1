#include "simulator/autocast.h"

#include "simulator/machine.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <string>

namespace dt::sim {
namespace {

enum class Rule : std::uint8_t { Narrow, Float, FloatResult, Widest };

at::ScalarType target_type(Rule rule, std::span<const c10::IValue> arguments) {
  at::ScalarType type = rule == Rule::Float ? at::kFloat : at::autocast::get_autocast_dtype(kDeviceType);
  for (const c10::IValue& value : arguments) {
    if (rule == Rule::Widest && value.isTensor()) {
      type = at::autocast::prioritize(type, value.toTensor(), kDeviceType);
    }
  }
  return type;
}

template <Rule Chosen>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  if constexpr (Chosen == Rule::FloatResult) {
    const std::optional<int> dtype = op.schema().argumentIndexWithName("dtype");
    if (dtype && arguments[*dtype].isNone() && at::autocast::is_eligible(arguments[0].toTensor(), kDeviceType)) {
      arguments[*dtype] = at::kFloat;
    }
  } else {
    const at::ScalarType type = target_type(Chosen, arguments);
    for (c10::IValue& value : arguments) {
      if (value.isTensor()) {
        value = at::autocast::cached_cast(type, value.toTensor(), kDeviceType);
      } else if (value.isTensorList()) {
        value = at::autocast::cached_cast(type, at::TensorList(value.toTensorVector()), kDeviceType);
      }
    }
  }
  op.callBoxed(stack);
}

template <Rule Chosen>
void add(torch::Library& aten, std::initializer_list<std::string> entries) {
  for (std::string name : entries) {
    if (const std::size_t comma = name.find(", "); comma != std::string::npos) {
      name.replace(comma, 2, ".");
    }
    aten.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&cast_and_call<Chosen>>());
  }
}

} // namespace

// LibTorch lists each operator as a name, or as a name and an overload.
#define DT_ENTRY(...) #__VA_ARGS__,

void register_autocast(torch::Library& aten) {
  add<Rule::Narrow>(aten, {AT_FORALL_LOWER_PRECISION_FP(DT_ENTRY)});
  add<Rule::Float>(aten, {AT_FORALL_FP32(DT_ENTRY)});
  add<Rule::FloatResult>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(DT_ENTRY)});
  add<Rule::Widest>(aten, {AT_FORALL_PROMOTE(DT_ENTRY)});
}

} // namespace dt::sim
