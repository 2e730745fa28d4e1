#include "simulator/operators.h"

#include "simulator/autocast.h"
#include "simulator/backend.h"
#include "simulator/copy.h"
#include "simulator/kernel.h"
#include "simulator/machine.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <torch/library.h>

#include <list>

namespace dt::sim {
namespace {

constexpr auto kKey = c10::DispatchKey::PrivateUse1;

void check_options(std::optional<at::Device> where, std::optional<bool> pinned) {
  TORCH_CHECK(!where || where->index() <= 0, "sim: there is one simulated device, sim:0");
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> type, std::optional<at::Layout> /*layout*/,
                 std::optional<at::Device> where, std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  check_options(where, pinned);
  return at::detail::empty_generic(sizes, device_allocator(), c10::DispatchKeySet(kKey), c10::dtype_or_default(type),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> where,
                         std::optional<bool> pinned) {
  check_options(where, pinned);
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), c10::DispatchKeySet(kKey),
                                           c10::dtype_or_default(type));
}

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  c10::getDeviceAllocator(kDeviceType)->recordStream(tensor.storage().data_ptr(), stream);
}

/// Lets set_data(), and so Module::to(), move a tensor between the host and the device.
bool can_take_data_of(const at::Tensor& self, const at::Tensor& from) {
  const auto plain = [](const at::Tensor& t) {
    return t.layout() == at::kStrided && (t.is_cpu() || t.is_privateuseone());
  };
  return plain(self) && plain(from);
}

std::int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                              const std::optional<at::Tensor>& mask, double dropout, bool causal,
                              std::optional<double> scale, bool grouped) {
  if (query.scalar_type() == at::kBFloat16 && machine().options().profile.compute_capability < 80) {
    return static_cast<std::int64_t>(at::SDPBackend::math);
  }
  return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped);
}

void run_unlisted(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Kernel kernel(op);
  kernel(op, keys, stack);
}

bool needs_kernel(const c10::OperatorHandle& op) {
  if (!op.hasSchema() || !op.schema().name().starts_with("aten::") || op.hasKernelForDispatchKey(kKey)) {
    return false;
  }
  // Convolution is composite, but on a device that it does not know it ends in an operator that the CPU lacks.
  const bool convolves = op.schema().overload_name().empty() && (op.schema().name() == "aten::convolution" ||
                                                                 op.schema().name() == "aten::convolution_backward");
  return convolves || op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

torch::Library& library(const char* space, c10::DispatchKey key) {
  // Destroying a library takes its kernels away, and tensors may outlive static destructors.
  static auto* const libraries = new std::list<torch::Library>;
  return libraries->emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

} // namespace

void register_operators() {
  torch::Library& aten = library("aten", kKey);
  aten.impl("empty.memory_format", TORCH_FN(empty));
  aten.impl("empty_strided", TORCH_FN(empty_strided));
  aten.impl("_copy_from", TORCH_FN(copy_from));
  aten.impl("record_stream", TORCH_FN(record_stream));
  aten.impl("_has_compatible_shallow_copy_type", TORCH_FN(can_take_data_of));
  aten.impl("_fused_sdp_choice", TORCH_FN(choose_attention));
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
  // LibTorch resolves a lazy conjugate or negation by copying it, so the copy itself must not ask for that.
  for (const auto lazy : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library("aten", lazy).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
  // It takes no generator. Run on device tensors, its parts draw from the device's.
  aten.impl("native_dropout", TORCH_FN(at::native::native_dropout_cpu));

  // LibTorch's own views know no device, never look at the data, and keep the dispatch keys of their base.
  aten.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  aten.impl("view", TORCH_FN(at::native::view));
  aten.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  aten.impl("unfold", TORCH_FN(at::native::unfold));
  aten.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  aten.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));

  // A composite kernel outranks a fallback and may round differently, so each of the CPU's kernels is claimed by name.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    if (const auto op = dispatcher.findOp(name); op && needs_kernel(*op)) {
      aten.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*op)));
    }
  }
  library("_", kKey).fallback(torch::CppFunction::makeFromBoxedFunction<&run_unlisted>());

  register_autocast(library("aten", c10::DispatchKey::AutocastPrivateUse1));
  library("_", c10::DispatchKey::AutocastPrivateUse1).fallback(torch::CppFunction::makeFallthrough());
}

} // namespace dt::sim
