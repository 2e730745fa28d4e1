#include "simulator/cuda_card.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/native_dropout_native.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <mutex>
#include <string_view>
#include <unordered_set>

#include "simulator/cost.h"
#include "simulator/cuda_composites.h"
#include "simulator/cuda_draws.h"
#include "simulator/products.h"
#include "simulator/twins.h"

namespace dt::sim {
namespace {

using c10::DispatchKey;
using Values = c10::ArrayRef<c10::IValue>;

/// These launch no kernel, and so work on the stand-in as they are.
constexpr auto kLeftToCuda = std::to_array<std::string_view>(
    {"aten::_efficientzerotensor", "aten::_fused_sdp_choice", "aten::_local_scalar_dense", "aten::_resize_output_",
     "aten::is_set_to", "aten::record_stream", "aten::resize_", "aten::set_"});
/// These have no kernel for CUDA alone, but what they decompose into may exist only there, or only on the CPU.
constexpr auto kHookedToo = std::to_array<std::string_view>({"aten::convolution", "aten::copy_"});
constexpr std::string_view kCpuAttention = "aten::_scaled_dot_product_flash_attention_for_cpu";

struct Meter {
  std::mutex mutex;
  Profile profile;
  CudaLoad load;
};

Meter& meter() {
  static auto* const only = new Meter; // Tensors may outlive static destructors.
  return *only;
}

/// These are the values of `link` in simulator/cuda/timeline.cpp.
enum Link : std::int8_t { None = -1, Upload, Download };

void* current_cuda_stream() {
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  return cuda.getStream(cuda.getDevice()).native_handle();
}

void issue(Link link, double seconds) {
  static auto* const tell =
      reinterpret_cast<void (*)(const void*, int, double, double)>(::dlsym(RTLD_DEFAULT, "dt_stand_in_issue"));
  tell(current_cuda_stream(), link, meter().profile.launch_seconds, seconds);
}

bool computes_everything() {
  return cuda_value_bytes() > kSmallTensorBytes;
}

template <class Visitor>
void for_each_on_cuda(Values values, Visitor visit) {
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cuda()) {
        visit(tensor);
      }
    });
  }
}

c10::DataPtr copy_to_cuda(const c10::Storage& twin) {
  c10::DataPtr memory = c10::GetAllocator(c10::kCUDA)->allocate(twin.nbytes());
  if (twin.nbytes() > 0 && twin.nbytes() <= cuda_value_bytes()) {
    std::memcpy(memory.get(), twin.data(), twin.nbytes());
  }
  return memory;
}

/// Takes the place of one of CUDA's kernels. It runs the CPU's if the tensors have values, and otherwise CUDA's own,
/// which allocates what it would on a GPU and computes nothing.
class CudaKernel final : public c10::OperatorKernel {
 public:
  explicit CudaKernel(const c10::OperatorHandle& op)
      : flops_(flop_rule(op.schema().name())),
        generator_(op.schema().argumentIndexWithName("generator")),
        has_twin_(op.hasComputedKernelForDispatchKey(DispatchKey::CPU)),
        copies_(op.schema().name() == "aten::copy_"),
        allocates_(op.schema().name() == "aten::empty" || op.schema().name() == "aten::empty_strided"),
        multiplies_((op.schema().name() == "aten::mm" || op.schema().name() == "aten::addmm") &&
                    op.schema().overload_name().empty()) {
    if (op.hasComputedKernelForDispatchKey(DispatchKey::CUDA)) {
      own_.emplace(op.getComputedKernelForDispatchKey(DispatchKey::CUDA));
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    thread_local int depth = 0;
    ++depth;
    const auto leave = c10::make_scope_exit([] { --depth; });
    const torch::jit::Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
    torch::jit::Stack results;
    if (allocates_ || !try_on_cpu(op, arguments, results)) {
      TORCH_CHECK_NOT_IMPLEMENTED(allocates_ || !computes_everything(), "the simulated GPU cannot compute ",
                                  op.operator_name(), ", which has no kernel for the CPU");
      results = arguments;
      own_.value().callBoxed(op, keys, &results);
      zero_small_results(op, results);
    }
    if (depth == 1 && !allocates_) {
      count(arguments, results.empty() ? written(op.schema(), arguments) : results);
    }
    std::ranges::move(results, std::back_inserter(*stack));
  }

 private:
  bool try_on_cpu(const c10::OperatorHandle& op, Values arguments, torch::jit::Stack& results) const {
    // A product of small tensors may be vast, as a LoRA's is, and seldom steers a script.
    bool small = has_twin_ && (flops_ == nullptr || computes_everything());
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      const c10::AliasInfo* alias = op.schema().arguments()[index].alias_info();
      for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
        const bool is_written = tensor.is_cuda() && alias != nullptr && alias->isWrite();
        small = small && (is_written ? tensor.storage().nbytes() : tensor.nbytes()) <= cuda_value_bytes();
      });
    }
    try {
      results = small ? run_on_cpu(op, arguments) : results;
      return small;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) { // In a dry run it may have met zeros where it expected indices or probabilities.
      if (computes_everything()) {
        throw;
      }
      return false;
    }
  }

  [[nodiscard]] torch::jit::Stack run_on_cpu(const c10::OperatorHandle& op, Values arguments) const {
    const c10::FunctionSchema& schema = op.schema();
    std::optional<c10::Device> device;
    for_each_on_cuda(arguments, [&](const at::Tensor& tensor) {
      device = tensor.device();
      if (tensor.numel() > 0) {
        static_cast<void>(region_of(tensor, schema.name().c_str())); // It refuses a tensor that is paged out.
      }
    });
    const c10::DeviceGuard on_device(device.value_or(c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice()));
    for (std::size_t index = 0; index < arguments.size() && !copies_; ++index) {
      for_each_tensor(arguments[index], [&](const at::Tensor& tensor) {
        if (!tensor.is_cuda() && !schema.name().starts_with("aten::_foreach_")) {
          check_host_operand(schema, index, arguments[index], tensor, on_device.current_device(), flops_ == nullptr);
        }
      });
    }

    Twins twins(on_device.current_device(), c10::kCPU, copy_to_cuda);
    torch::jit::Stack results = twins.twins_of(arguments);
    std::optional<CudaDraws> draws;
    if (generator_) {
      const at::Generator given = arguments[*generator_].toOptional<at::Generator>().value_or(at::Generator());
      TORCH_CHECK(!given.defined() || given.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found '", given.device().type(), "'");
      results[*generator_] =
          draws.emplace(given.defined() ? given : at::globalContext().defaultGenerator(on_device.current_device()))
              .host();
    }
    if (!multiplies_ || !multiply_widened(results)) {
      op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &results);
    }
    if (draws) {
      draws->finish();
    }
    for_each_on_cuda(arguments, [&](const at::Tensor& tensor) { twins.original_of(twins.twin_of(tensor)); });
    if (copies_) {
      return {arguments[0]};
    }
    for (c10::IValue& result : results) {
      result = map_tensors(result, [&](const at::Tensor& twin) { return twins.original_of(twin); });
    }
    return results;
  }

  /// A small result of large tensors, such as a loss, would otherwise hold what was in its block before.
  static void zero_small_results(const c10::OperatorHandle& op, Values results) {
    if (!op.schema().is_mutable() && !computes_everything()) {
      for_each_on_cuda(results, [](const at::Tensor& tensor) {
        if (const c10::Storage& storage = tensor.storage();
            storage.nbytes() > 0 && storage.nbytes() <= kSmallTensorBytes && storage.use_count() == 1) {
          std::memset(storage.mutable_data(), 0, storage.nbytes());
        }
      });
    }
  }

  /// These are the results of an operator that works in place and returns nothing, as a fused optimizer does.
  static torch::jit::Stack written(const c10::FunctionSchema& schema, Values arguments) {
    torch::jit::Stack values;
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      if (const c10::AliasInfo* alias = schema.arguments()[index].alias_info(); alias != nullptr && alias->isWrite()) {
        values.push_back(arguments[index]);
      }
    }
    return values;
  }

  void count(Values arguments, Values results) const {
    const std::scoped_lock lock(meter().mutex);
    auto& [mutex, profile, load] = meter();
    ++load.kernels;
    if (copies_ && arguments[0].toTensor().is_cuda() != arguments[1].toTensor().is_cuda()) {
      const at::Tensor& target = arguments[0].toTensor();
      (target.is_cuda() ? load.uploaded_bytes : load.downloaded_bytes) += static_cast<std::int64_t>(target.nbytes());
      issue(target.is_cuda() ? Upload : Download,
            static_cast<double>(target.nbytes()) / (target.is_cuda() ? profile.upload_bytes : profile.download_bytes));
      return;
    }
    std::size_t traffic = 0;
    for (const Values values : {arguments, copies_ ? Values() : results}) {
      for_each_on_cuda(
          values, [&](const at::Tensor& tensor) { traffic += std::min(tensor.nbytes(), tensor.storage().nbytes()); });
    }
    double seconds = static_cast<double>(traffic) / profile.memory_bytes;
    if (flops_ != nullptr) {
      const double rate = flops_per_second(profile, arguments[0].toTensor().scalar_type());
      seconds = std::max(seconds, flops_(arguments, results[0].toTensor()) / rate);
    }
    load.kernel_seconds += seconds;
    issue(None, seconds);
  }

  std::optional<c10::SafeKernelFunction> own_;
  FlopRule flops_;
  std::optional<int> generator_;
  bool has_twin_;
  bool copies_;
  bool allocates_;
  bool multiplies_;
};

bool wants_hook(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  const auto& returns = op.schema().returns();
  const bool is_view = !returns.empty() && returns[0].alias_info() != nullptr && !returns[0].alias_info()->isWrite();
  if (is_view || std::ranges::count(kLeftToCuda, name) > 0) {
    return false;
  }
  // Where values matter, these two are composed of other operators instead.
  if (name == "aten::native_dropout" || name == "aten::_fused_rms_norm") {
    return !computes_everything();
  }
  return op.hasKernelForDispatchKey(DispatchKey::CUDA) || name.starts_with(kCpuAttention) ||
         (op.schema().overload_name().empty() && std::ranges::count(kHookedToo, name) > 0);
}

torch::Library& lasting_library(const std::string& space, DispatchKey key) {
  static auto* const libraries = new std::list<torch::Library>; // Destroying one would take its kernels away.
  return libraries->emplace_back(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

/// LibTorch warns of every kernel that is replaced.
struct NoWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

} // namespace

void hook_cuda_operators(const Profile& profile) {
  static auto* const seen = new std::unordered_set<c10::OperatorName>;
  NoWarnings silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  const bool is_first = seen->empty();
  meter().profile = profile;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (op && op->hasSchema() && wants_hook(*op) && seen->insert(name).second) {
      lasting_library(std::string(name.getNamespace().value_or("_")), DispatchKey::CUDA)
          .impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<CudaKernel>(*op)));
    }
  }
  if (is_first && computes_everything()) {
    at::globalContext().setUserEnabledCuDNN(false);
    lasting_library("aten", DispatchKey::CUDA).impl("native_dropout", TORCH_FN(at::native::native_dropout_cpu));
    for (const DispatchKey key : {DispatchKey::CUDA, DispatchKey::AutogradCUDA}) {
      compose_as_on_cpu(lasting_library("aten", key));
    }
  }
}

CudaLoad cuda_load() {
  const std::scoped_lock lock(meter().mutex);
  return meter().load;
}

double cuda_seconds() {
  static auto* const ask = reinterpret_cast<double (*)(const void*)>(::dlsym(RTLD_DEFAULT, "dt_stand_in_catch_up"));
  return ask(current_cuda_stream());
}

} // namespace dt::sim
