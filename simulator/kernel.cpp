#include "simulator/kernel.h"

#include "simulator/backend.h"
#include "simulator/machine.h"
#include "simulator/products.h"
#include "simulator/twins.h"

namespace dt::sim {
namespace {

bool on_device(const at::Tensor& tensor) {
  return tensor.device().type() == kDeviceType;
}

/// CUDA's fused optimizers walk all their lists with one flat index, and refuse tensors for which that is wrong.
void check_fused_lists(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  const auto parameters = arguments[0].toListRef();
  for (std::size_t a = 0; a < arguments.size(); ++a) {
    if (!arguments[a].isTensorList() || schema.arguments()[a].name() == "state_steps") {
      continue;
    }
    const auto list = arguments[a].toListRef();
    for (std::size_t i = 0; i < std::min(list.size(), parameters.size()); ++i) {
      const at::Tensor& tensor = list[i].toTensor();
      const at::Tensor& parameter = parameters[i].toTensor();
      const bool same_layout = (tensor.is_contiguous() && parameter.is_contiguous()) ||
                               (tensor.is_non_overlapping_and_dense() && tensor.strides() == parameter.strides());
      TORCH_CHECK(same_layout && tensor.sizes() == parameter.sizes() && tensor.dtype() == parameter.dtype(),
                  "sim: ", schema.name(), ": ", schema.arguments()[a].name(), "[", i,
                  "] must be dense, with its parameter's type, shape and strides");
    }
  }
}

bool has_mask(c10::ArrayRef<c10::IValue> arguments) {
  bool found = false;
  for_each_tensor(arguments[1], [&](const at::Tensor& index) {
    found |= on_device(index) && (index.scalar_type() == at::kBool || index.scalar_type() == at::kByte);
  });
  return found;
}

} // namespace

struct Kernel::Operands {
  c10::SmallVector<at::Tensor, 6> read;
  c10::SmallVector<at::Tensor, 6> written;
};

Kernel::Kernel(const c10::OperatorHandle& op) {
  const std::string_view name = op.schema().name();
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  flops_ = flop_rule(name);
  shapes_ = shape_rule(op.operator_name());
  workspace_ = workspace_rule(name);
  generator_ = op.schema().argumentIndexWithName("generator");
  metadata_only_ = (alias != nullptr && !alias->isWrite()) || name == "aten::resize_" || name == "aten::set_" ||
                   name == "aten::is_set_to";
  fused_optimizer_ = name.starts_with("aten::_fused_adam") || name.starts_with("aten::_fused_sgd");
  keeps_numbers_single_ = op.hasTag(at::Tag::pointwise) || op.hasTag(at::Tag::data_dependent_output) ||
                          name == "aten::fill_" || name == "aten::zero_" || name == "aten::all" || name == "aten::any";
  multiplies_ = (name == "aten::mm" || name == "aten::addmm") && op.schema().overload_name().empty();
  gathers_ = name == "aten::index_select" || name == "aten::index" || name == "aten::gather";
  // An operator from outside LibTorch that works in place is taken to read what it writes.
  updates_ = name.ends_with('_') &&
             (op.hasTag(at::Tag::pointwise) || fused_optimizer_ || !name.starts_with("aten::")) &&
             name != "aten::fill_" && name != "aten::zero_";
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    host_wait_ = HostWait::ForMasks;
  } else if (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) {
    host_wait_ = HostWait::Always;
  }
}

void Kernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/, torch::jit::Stack* stack) const {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  Operands operands = inspect(schema, arguments);

  const c10::DeviceType type = computes(operands) ? c10::kCPU : c10::kMeta;
  Twins twins(device(), type, [type](const c10::Storage& twin) { // The kernel's memory becomes the device's.
    c10::DataPtr backing = type == c10::kCPU ? twin.set_data_ptr({twin.mutable_data(), c10::kCPU}) : c10::DataPtr();
    return machine().allocate(BlockKind::Device, twin.nbytes(), std::move(backing));
  });
  torch::jit::Stack results = twins.twins_of(arguments);
  if (generator_) {
    results[*generator_] = host_generator(arguments[*generator_].toOptional<at::Generator>());
  }
  if (type == c10::kMeta) {
    infer_shapes(op, results);
  } else if (!multiplies_ || !multiply_widened(results)) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &results);
  }

  for (const at::Tensor& tensor : operands.written) {
    twins.original_of(twins.twin_of(tensor));
  }
  for (c10::IValue& result : results) {
    result = map_tensors(result, [&](const at::Tensor& twin) {
      at::Tensor tensor = twins.original_of(twin);
      if (std::ranges::none_of(operands.written, [&](const at::Tensor& other) { return other.is_same(tensor); })) {
        operands.written.push_back(tensor);
      }
      return tensor;
    });
  }
  if (workspace_ != nullptr) { // It is never touched, and counts towards the peak.
    static_cast<void>(device_allocator()->allocate(workspace_(arguments, results, machine().options().profile)));
  }
  if (!metadata_only_) {
    launch(schema.name().c_str(), arguments, operands);
  }
  torch::jit::drop(*stack, arguments.size());
  std::ranges::move(results, std::back_inserter(*stack));
}

Kernel::Operands Kernel::inspect(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) const {
  constexpr Address kMatrixAlignment = 16;
  const char* name = schema.name().c_str();
  Operands operands;
  c10::SmallVector<Use, 8> uses;
  for (std::size_t a = 0; a < arguments.size(); ++a) {
    const c10::Argument& declared = schema.arguments()[a];
    const bool writes = declared.alias_info() != nullptr && declared.alias_info()->isWrite();
    for_each_tensor(arguments[a], [&](const at::Tensor& tensor) {
      if (!on_device(tensor)) {
        check_host_operand(schema, a, arguments[a], tensor, device(),
                           flops_ == nullptr && (!fused_optimizer_ || declared.name() == "lr"));
        return;
      }
      (writes ? operands.written : operands.read).push_back(tensor);
      if (!metadata_only_ && tensor.numel() > 0) {
        uses.push_back({region_of(tensor, name), writes});
        // An offset is the model's own doing, and the same with any runtime. The storage's start is the runtime's.
        TORCH_CHECK(flops_ == nullptr || address_of(tensor.storage().data()) % kMatrixAlignment == 0, "sim: ", name,
                    " found ", declared.name(), " misaligned: cuBLAS and cuDNN choose slower kernels, which round ",
                    "differently, unless a storage starts at a multiple of ", kMatrixAlignment, " bytes");
      }
    });
  }
  if (fused_optimizer_) {
    check_fused_lists(schema, arguments);
  }
  machine().check_resident(name, uses);
  return operands;
}

bool Kernel::computes(const Operands& operands) const {
  if (!machine().options().shapes_only) {
    return true;
  }
  const auto single = [](const at::Tensor& tensor) { return tensor.numel() <= 1; };
  return keeps_numbers_single_ && std::ranges::all_of(operands.read, single) &&
         std::ranges::all_of(operands.written, single);
}

void Kernel::infer_shapes(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  if (shapes_ != nullptr) {
    stack = shapes_(stack);
    return;
  }
  // Computing it instead would touch the memory that the device only pretends to have.
  const bool has_meta = op.hasKernelForDispatchKey(c10::DispatchKey::Meta);
  TORCH_CHECK_NOT_IMPLEMENTED(
      has_meta || metadata_only_, "sim: shapes-only mode has no rule for ", op.operator_name(),
      host_wait_ == HostWait::Always ? ", whose result depends on the data" : "; add one to simulator/shape_rules.cpp");
  op.redispatchBoxed(c10::DispatchKeySet(has_meta ? c10::DispatchKey::Meta : c10::DispatchKey::CPU), &stack);
}

void Kernel::launch(const char* name, c10::ArrayRef<c10::IValue> arguments, const Operands& operands) const {
  c10::SmallVector<Use, 8> uses;
  std::size_t traffic = 0;
  const auto add = [&](const at::Tensor& tensor, bool writes, std::size_t most_bytes) {
    if (tensor.numel() > 0) {
      uses.push_back({region_of(tensor, name), writes});
      traffic += (writes && updates_ ? 2 : 1) * std::min({most_bytes, tensor.nbytes(), uses.back().region.bytes()});
    }
  };
  const std::size_t most_read = gathers_ && !operands.written.empty() ? operands.written[0].nbytes() : SIZE_MAX;
  for (const at::Tensor& tensor : operands.read) {
    add(tensor, false, most_read);
  }
  for (const at::Tensor& tensor : operands.written) {
    add(tensor, true, SIZE_MAX);
  }

  const Profile& profile = machine().options().profile;
  double seconds = static_cast<double>(traffic) / profile.memory_bytes;
  if (flops_ != nullptr && !operands.written.empty()) {
    const double rate = flops_per_second(profile, arguments[0].toTensor().scalar_type());
    seconds = std::max(seconds, flops_(arguments, operands.written[0]) / rate);
  }
  machine().run_kernel(name, seconds, uses);
  if (host_wait_ == HostWait::Always || (host_wait_ == HostWait::ForMasks && has_mask(arguments))) {
    machine().synchronize(current_stream());
  }
}

} // namespace dt::sim
