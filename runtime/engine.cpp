#include "dt/engine.h"

#include <ATen/ops/empty.h>

#include <cmath>
#include <utility>

#include "dt/errors.h"
#include "runtime/engine_impl.h"
#include "runtime/paging/module_tensors.h"

namespace dt {
namespace {

std::shared_ptr<runtime::EngineImpl> lock(const std::weak_ptr<runtime::EngineImpl>& impl, const char* what) {
  auto locked = impl.lock();
  if (!locked) {
    throw InputError(std::string(what) + " cannot be used once its engine is gone. Keep the engine alive for longer.");
  }
  return locked;
}

} // namespace

Engine::Engine(const Config& config) : impl_(std::make_shared<runtime::EngineImpl>(config)) {}

Engine::~Engine() = default;

int Engine::rank() const {
  return impl_->rank().world.rank();
}

int Engine::world_size() const {
  return impl_->rank().world.size();
}

int Engine::local_rank() const {
  return impl_->rank().world.local_rank();
}

at::Device Engine::device() const {
  return impl_->rank().device.id();
}

at::ScalarType Engine::dtype() const {
  return impl_->dtype();
}

const Config& Engine::config() const {
  return impl_->config();
}

void Engine::manage(torch::nn::Module& module, const ModelOptions& options) {
  impl_->take_over({{module, options}}, {});
}

void Engine::release(torch::nn::Module& module) {
  impl_->release(module);
}

Optimizer Engine::prepare(torch::nn::Module& module, const AdamW& adamw, const ModelOptions& options) {
  ParameterGroup group{.options = adamw};
  for (const runtime::NamedTensor& parameter : runtime::parameters_of(module)) {
    if (parameter.tensor.requires_grad()) {
      group.parameters.push_back(parameter.tensor);
    }
  }
  return prepare({{module, options}}, {group});
}

Optimizer Engine::prepare(const std::vector<TrainedModel>& models, const std::vector<ParameterGroup>& groups) {
  if (std::ranges::all_of(groups, [](const ParameterGroup& group) { return group.parameters.empty(); })) {
    throw InputError("Engine::prepare was given no parameter to train. For a frozen model, call Engine::manage.");
  }
  return {impl_, impl_->take_over(models, groups)->handle()};
}

void Engine::backward(const at::Tensor& loss) {
  impl_->backward(loss);
}

double Engine::loss_scale() const {
  return impl_->loss_scale().value();
}

double Engine::clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm) {
  if (std::isnan(max_norm) || max_norm < 0) {
    throw InputError("the largest gradient norm cannot be negative. For the norm alone, pass infinity.");
  }
  return impl_->clip_grad_norm(parameters, max_norm);
}

Weights Engine::weights(const torch::nn::Module& module, at::ScalarType dtype) {
  Weights weights;
  for (const auto& tensors : {runtime::parameters_of(module), runtime::buffers_of(module)}) {
    for (const runtime::NamedTensor& named : tensors) {
      const at::Tensor& tensor = named.tensor;
      const at::ScalarType type = tensor.is_floating_point() ? dtype : tensor.scalar_type();
      auto read = [impl = std::weak_ptr(impl_), tensor, type] {
        return lock(impl, "Engine::weights")->values(tensor, type);
      };
      weights.set(named.name, {tensor.sizes().vec(), type, std::move(read), "the engine"});
    }
  }
  return weights;
}

std::vector<double> Engine::all_reduce(std::vector<double> values, Reduction reduction) {
  const runtime::RankContext& parts = impl_->rank();
  const auto combine = reduction == Reduction::Max ? comm::Combine::Max : comm::Combine::Sum;
  parts.sequencer.together("all_reduce of " + std::to_string(values.size()) + " values",
                           [&] { parts.world.all_reduce(values, combine); });
  for (double& value : values) {
    value /= reduction == Reduction::Mean ? world_size() : 1;
  }
  return values;
}

at::Tensor Engine::all_gather(const at::Tensor& tensor) {
  const runtime::Nested own_work;
  const runtime::RankContext& parts = impl_->rank();
  std::vector<std::int64_t> sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), world_size());
  const at::Tensor all = at::empty(sizes, tensor.scalar_type());
  all.select(0, rank()).copy_(tensor.detach());
  parts.sequencer.together(c10::str("all_gather of ", tensor.scalar_type(), tensor.sizes()),
                           [&] { parts.world.all_gather({static_cast<std::byte*>(all.data_ptr()), all.nbytes()}); });
  return all.to(tensor.device());
}

void Engine::barrier() {
  impl_->rank().sequencer.together("a barrier");
}

void Engine::trim() {
  impl_->give_up_work();
  impl_->cache_sizer().shrink();
}

MemoryReport Engine::memory() {
  const offload::Ledger& ledger = impl_->rank().memory.ledger();
  return {by_name(ledger.holdings(offload::Tier::Device)), by_name(ledger.holdings(offload::Tier::Host)),
          impl_->cache_sizer().take_peak(), by_name(ledger.holdings(offload::Tier::Disk))};
}

Optimizer::Optimizer(std::weak_ptr<runtime::EngineImpl> impl, std::weak_ptr<runtime::ShardedOptimizer> sharded)
    : impl_(std::move(impl)), sharded_(std::move(sharded)) {}

runtime::ShardedOptimizer& Optimizer::sharded() const {
  const auto alive = impl();
  const auto sharded = sharded_.lock();
  if (!sharded) {
    throw InputError("this optimizer has ended, since its models were released. Prepare them again for a new one.");
  }
  return *sharded;
}

std::shared_ptr<runtime::EngineImpl> Optimizer::impl() const {
  return lock(impl_, "An optimizer");
}

std::optional<StepResult> Optimizer::step() {
  const auto alive = impl();
  return alive->step(sharded(), alive->config().gradient_accumulation_steps);
}

std::optional<StepResult> Optimizer::step_now() {
  return impl()->step(sharded(), 1);
}

void Optimizer::zero_grad() {
  impl()->zero_grad(sharded());
}

void Optimizer::set_max_grad_norm(std::optional<double> max_norm) {
  if (max_norm && (std::isnan(*max_norm) || *max_norm <= 0)) {
    throw InputError("the largest gradient norm must be above 0. To turn clipping off, pass std::nullopt.");
  }
  sharded().set_max_grad_norm(max_norm);
}

std::size_t Optimizer::group_count() const {
  return sharded().groups().size();
}

OptimizerOptions& Optimizer::options(std::size_t group) {
  if (group >= group_count()) {
    throw InputError("the optimizer has no group " + std::to_string(group) + ". Groups count from 0.");
  }
  return sharded().groups()[group];
}

} // namespace dt
