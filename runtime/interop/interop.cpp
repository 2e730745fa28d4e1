#include "dt/interop.h"

#include <ATen/ops/empty.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>

#include <future>
#include <list>

#include "dt/errors.h"
#include "dt/resident.h"
#include "runtime/access.h"
#include "runtime/engine_impl.h"
#include "simulator/cuda_card.h"

namespace dt::interop {

using runtime::Access;

void expose(Optimizer& optimizer) {
  Access::impl(optimizer)->expose(Access::sharded(optimizer));
}

bool backward(Engine& engine, const std::vector<at::Tensor>& roots, const std::function<void()>& run, double loss_scale,
              bool complete, bool tentative) {
  return Access::impl(engine)->backward(roots, run, loss_scale, complete, tentative);
}

StepResult step(Optimizer& optimizer, std::vector<OptimizerOptions> groups, const std::vector<Stepping>& parameters) {
  const auto engine = Access::impl(optimizer);
  runtime::ShardedOptimizer& sharded = Access::sharded(optimizer);
  engine->settle_writes("the optimizer's step");
  engine->exposed(sharded).choose(std::move(groups), parameters);
  return engine->update(sharded, /*keeps_gradients=*/true);
}

std::map<std::string, at::Tensor> state_of(Optimizer& optimizer, const at::Tensor& parameter) {
  return Access::impl(optimizer)->exposed(Access::sharded(optimizer)).state_of(parameter);
}

std::int64_t steps_of(Optimizer& optimizer, const at::Tensor& parameter) {
  return Access::impl(optimizer)->exposed(Access::sharded(optimizer)).steps_of(parameter);
}

void assign(Optimizer& optimizer, const at::Tensor& parameter, const at::Tensor& values) {
  Access::impl(optimizer)->exposed(Access::sharded(optimizer)).assign(parameter, values);
}

void keep_values(const at::Tensor& tensor) {
  if (runtime::PagedStorage* storage = runtime::PagedStorage::of(tensor);
      storage != nullptr && storage->bucket == nullptr) {
    storage->leave_home();
  }
}

void begin_lockstep(Engine& engine) {
  Access::impl(engine)->settle_writes("work on all gradients or optimizer state");
  Access::impl(engine)->writes().set_lockstep(true);
}

void end_lockstep(Engine& engine, bool settles) {
  runtime::WriteSet& writes = Access::impl(engine)->writes();
  const auto leave = c10::make_scope_exit([&] { writes.set_lockstep(false); });
  if (settles) {
    writes.settle();
  }
}

void page_out(Engine& engine, const at::Tensor& tensor) {
  runtime::WriteSet& writes = Access::impl(engine)->writes();
  if (runtime::WriteSet::in_lockstep() != &writes) {
    throw InputError("interop::page_out must come between begin_lockstep and end_lockstep.");
  }
  writes.page_out(tensor);
}

void set_loss_scale(Engine& engine, double scale) {
  runtime::LossScale& own = Access::impl(engine)->loss_scale();
  if (!own.dynamic() || !(scale > 0)) {
    throw InputError("a loss scale must be above 0, and only an engine in fp16 has one.");
  }
  own.restore(std::max(scale, 1.0), 0);
}

at::Tensor lazy_copy(const at::Tensor& original, at::ScalarType dtype, at::Device device) {
  at::Tensor copy = runtime::PagedStorage::make_tensor(original.sizes(), dtype, device);
  runtime::PagedStorage::of(copy)->stand_for(original.tensor_data(), dtype);
  return copy;
}

std::optional<at::Tensor> original_of(const at::Tensor& tensor) {
  const runtime::PagedStorage* storage = runtime::PagedStorage::of(tensor);
  if (storage == nullptr || storage->slot || !storage->stands_for().defined() || !runtime::covers_storage(tensor) ||
      storage->stands_for().sizes() != tensor.sizes()) {
    return std::nullopt;
  }
  return storage->stands_for().tensor_data();
}

bool has_home(const at::Tensor& tensor) {
  const runtime::PagedStorage* storage = runtime::PagedStorage::of(tensor);
  return storage != nullptr && storage->slot;
}

std::int64_t writes_to(const at::Tensor& tensor) {
  const runtime::PagedStorage* storage = runtime::PagedStorage::of(tensor);
  return storage != nullptr ? storage->writes.load() : 0;
}

void call_resident(const std::vector<at::Tensor>& read, const std::vector<at::Tensor>& written,
                   const std::function<void()>& kernel) {
  std::vector<runtime::TensorUse> uses;
  for (const auto* tensors : {&read, &written}) {
    for (const at::Tensor& tensor : *tensors) {
      if (runtime::PagedStorage* storage = runtime::PagedStorage::of(tensor)) {
        uses.push_back({storage, tensors == &written});
      }
    }
  }
  if (runtime::WriteSet* writes = runtime::WriteSet::in_lockstep();
      writes != nullptr && runtime::Nested::is_outermost()) {
    writes->make_room(uses);
  }
  std::ranges::for_each(uses, runtime::route);
  const runtime::Nested nested;
  std::list<ResidentGuard> guards;
  for (const auto* tensors : {&read, &written}) {
    for (const at::Tensor& tensor : *tensors) {
      guards.emplace_back(tensor);
    }
  }
  kernel();
  for (const runtime::TensorUse& use : uses) {
    if (use.written) {
      use.storage->write_back();
    }
  }
}

void call_with_paging(const std::function<void()>& code) {
  const bool was_hidden = c10::impl::tls_is_dispatch_key_excluded(runtime::kPagingKey);
  const auto hide =
      c10::make_scope_exit([&] { c10::impl::tls_set_dispatch_key_excluded(runtime::kPagingKey, was_hidden); });
  c10::impl::tls_set_dispatch_key_excluded(runtime::kPagingKey, false);
  code();
}

std::int64_t loose_bytes(Engine& engine) {
  const runtime::RankContext& rank = Access::impl(engine)->rank();
  const c10::Device device = rank.device.id();
  return device.is_cpu()
             ? 0
             : c10::getDeviceAllocator(device.type())->getDeviceStats(device.index()).allocated_bytes[0].current -
                   rank.memory.ledger().total(offload::Tier::Device);
}

bool drop_weight_cache() {
  return offload::relieve(0);
}

std::shared_ptr<SavedTensor> save_for_backward(Engine& engine, const at::Tensor& tensor, bool is_parameter) {
  return Access::impl(engine)->saved_activations().save(tensor, is_parameter);
}

void wait_for_autograd(at::Device device) {
  // The thread takes one task at a time, and a task from a new thread inherits nothing of Python's. A device that has
  // failed cannot run it, and the script has been told of that failure already.
  std::async(std::launch::async, [device] {
    const at::Tensor nothing = at::empty({0}, device).requires_grad_();
    torch::autograd::grad({nothing.alias()}, {nothing}, {nothing.detach()});
  }).wait();
}

bool simulate_cuda(const Config& config) {
  if (sim::cuda_value_bytes() > 0) {
    sim::hook_cuda_operators(config.card.empty() ? sim::profiles().front() : sim::profile_named(config.card));
  }
  return sim::cuda_value_bytes() > 0;
}

} // namespace dt::interop
