#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "dt/config.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

/// The inputs of one recomputed call that wait on the host. It may outlive its engine.
class StowedInputs {
 public:
  StowedInputs() = default;
  virtual ~StowedInputs() = default;
  StowedInputs(const StowedInputs&) = delete;
  StowedInputs& operator=(const StowedInputs&) = delete;

  /// Starts to download those of the call's `results` that are worth it, as if they were inputs from place `first` on.
  /// Their device memory is freed only after the next call, so that nothing waits for them.
  virtual void add_results(const std::vector<at::Tensor>& results, std::size_t first) = 0;
  /// Once the call's work is enqueued: leaves undefined tensors in their places among the call's `inputs`.
  virtual void take_from(std::vector<at::Tensor>& inputs) = 0;
  /// Fills those places, ready on the current stream, and sends for the inputs of the call before.
  virtual void give_back(std::vector<at::Tensor>& inputs) = 0;
};

/// While it lives, and if `where` is Cpu, dt::recompute keeps its inputs on this rank's device in pinned host memory.
class HostActivations {
 public:
  HostActivations(const RankContext& rank, Offload where);
  /// The device must be idle.
  ~HostActivations();
  HostActivations(const HostActivations&) = delete;
  HostActivations& operator=(const HostActivations&) = delete;

  /// Starts to download those of a call's inputs that are worth it, for the newest engine that asks for that. Null if
  /// there are none.
  [[nodiscard]] static std::shared_ptr<StowedInputs> stow(const std::vector<at::Tensor>& inputs);

  /// Does the same for this engine, whether or not it asks for that. Its device is not the CPU.
  [[nodiscard]] std::shared_ptr<StowedInputs> stow_here(const std::vector<at::Tensor>& inputs);
  [[nodiscard]] static bool is_worth_stowing(const at::Tensor& input, c10::Device device);

  struct Shelf;

 private:
  RankContext rank_;
  std::shared_ptr<Shelf> shelf_;
};

} // namespace dt::runtime
