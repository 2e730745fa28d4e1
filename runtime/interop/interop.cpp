#include "dt/interop.h"

#include <c10/util/ScopeExit.h>

#include "dt/errors.h"
#include "runtime/access.h"
#include "runtime/engine_impl.h"

namespace dt::interop {

using runtime::Access;

void expose(Optimizer& optimizer) {
  Access::impl(optimizer)->expose(Access::sharded(optimizer));
}

void backward(Engine& engine, const std::vector<at::Tensor>& roots, const std::function<void()>& run, double loss_scale,
              bool complete) {
  Access::impl(engine)->backward(roots, run, loss_scale, complete);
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

} // namespace dt::interop
