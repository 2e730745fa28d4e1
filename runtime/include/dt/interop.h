#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dt/engine.h"
#include "dt/plan.h"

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
/// If it is `tentative` and another rank is at a different collective call, it makes no backward and returns false. So
/// a binding can leave out a call of its own before each backward, and make up for it only where a rank has made it.
bool backward(Engine& engine, const std::vector<at::Tensor>& roots, const std::function<void()>& run, double loss_scale,
              bool complete, bool tentative = false);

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

/// Returns a paged tensor on `device` that is converted from `original` for each use, and holds no memory between them.
/// Once it is written to, it is a tensor of its own.
[[nodiscard]] at::Tensor lazy_copy(const at::Tensor& original, at::ScalarType dtype, at::Device device);
/// Returns what a whole lazy_copy() is converted from, which after a write is its own memory.
[[nodiscard]] std::optional<at::Tensor> original_of(const at::Tensor& tensor);
/// Whether a paged tensor has a home that all ranks know, and is not this rank's own.
[[nodiscard]] bool has_home(const at::Tensor& tensor);
/// Counts the writes to a paged tensor that this rank has made or has learnt of. An optimizer's steps are left out.
[[nodiscard]] std::int64_t writes_to(const at::Tensor& tensor);

/// Calls a kernel that is no operator, while those of its tensors that are paged have an address.
void call_resident(const std::vector<at::Tensor>& read, const std::vector<at::Tensor>& written,
                   const std::function<void()>& kernel);
/// Calls code inside which LibTorch would hide paged tensors from dt, as it does in a subclass's __torch_dispatch__.
void call_with_paging(const std::function<void()>& code);
/// The bytes of the tensors on the device that are not the engine's.
[[nodiscard]] std::int64_t loose_bytes(Engine& engine);
/// Frees the weight cache, after a failed allocation that it could not give way to. Returns whether there was one.
[[nodiscard]] bool drop_weight_cache();

/// A tensor that autograd has saved for backward, and that may wait in host memory.
class SavedTensor {
 public:
  virtual ~SavedTensor() = default;
  [[nodiscard]] virtual at::Tensor get() = 0;
};
/// This is the pack hook that lets saved activations give way. A parameter is kept as the tensor that it is.
[[nodiscard]] std::shared_ptr<SavedTensor> save_for_backward(Engine& engine, const at::Tensor& tensor,
                                                             bool is_parameter);

/// A device's autograd thread lets go of a backward's objects only after that backward has returned. If they are
/// Python's, and the interpreter is ending by then, the process aborts. This waits until the thread holds none.
void wait_for_autograd(at::Device device);

/// If the process has the simulated CUDA GPU, makes that compute the operators that have been registered so far, and
/// returns true.
bool simulate_cuda(const Config& config);

// In a dry run on that GPU, a binding says what the script is doing. The first phase is "loading".
void see_phase(Engine& engine, const std::string& name);
/// Comes after each optimizer step. The last one gives the plan its times.
void see_step(Engine& engine);
/// Collective.
[[nodiscard]] Plan end_dry_run(Engine& engine);

} // namespace dt::interop
