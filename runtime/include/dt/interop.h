#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "dt/engine.h"

// What a binding needs to give a loop that knows nothing of dt the results of plain PyTorch. The Python package is
// built on it. Gradients and optimizer state become paged tensors, which operators may read and write like weights.
namespace dt::interop {

/// The `rule` of an optimizer that the program steps with code of its own. The engine then keeps its weights and
/// gradients, and checkpoints leave it out.
inline constexpr const char* kExternalRule = "external";

/// Collective. From now on each of the optimizer's parameters has its gradient in `.grad()`, averaged over the ranks
/// and without the loss scale. The engine follows what the program does to it, and a step does not clear it. Use the
/// backward() and step() of this header from then on.
void expose(Optimizer& optimizer);

/// Collective. `run` makes autograd's backward from `roots`, which the caller has multiplied by `loss_scale`.
/// Unless the gradient is `complete`, ranks that accumulate locally may leave their sums apart.
void backward(Engine& engine, const std::vector<at::Tensor>& roots, const std::function<void()>& run, double loss_scale,
              bool complete);

struct Stepping {
  at::Tensor parameter;
  std::size_t group = 0;
  /// The parameter has had this many updates before this one.
  std::int64_t steps = 0;
};

/// Collective. Updates those of these parameters that have a gradient, with these settings. Without any, it only finds
/// the gradient's norm, and lets the loss scale learn from it.
StepResult step(Optimizer& optimizer, std::vector<OptimizerOptions> groups, const std::vector<Stepping>& parameters);

/// A parameter's optimizer state as paged tensors, by name. Those of an earlier call keep the values that they have
/// now.
[[nodiscard]] std::map<std::string, at::Tensor> state_of(Optimizer& optimizer, const at::Tensor& parameter);
[[nodiscard]] std::int64_t steps_of(Optimizer& optimizer, const at::Tensor& parameter);

/// Does what `parameter.set_data(values)` would, and keeps the parameter the optimizer's, or makes it so again.
/// `values` has the shape and the type that the parameter was prepared with. One rank may call it alone.
void assign(Optimizer& optimizer, const at::Tensor& parameter, const at::Tensor& values);

/// Gives a paged gradient or array of state, with its views, a copy of its values that outlasts its optimizer.
void keep_values(const at::Tensor& tensor);

/// Collective. Until end_lockstep(), every rank runs the same operators on paged tensors, so that any number of them
/// can be written or made in bounded memory. Meanwhile the engine takes no model, backward or step.
/// After a failure, pass `settles` as false: the other ranks may not be there.
void begin_lockstep(Engine& engine);
void end_lockstep(Engine& engine, bool settles = true);

/// Collective, in lockstep. Moves a tensor from the device to host memory, once for each machine, and leaves it paged
/// in place. It leaves alone one that is small, has views, or is paged already.
void page_out(Engine& engine, const at::Tensor& tensor);

/// Takes up a loss scale that was saved elsewhere. Only an engine in fp16 has one.
void set_loss_scale(Engine& engine, double scale);

} // namespace dt::interop
