#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "dt/config.h"
#include "dt/optimizer.h"
#include "dt/weights.h"

namespace torch::nn {
class Module;
} // namespace torch::nn

namespace dt {

struct ModelOptions {
  /// Where each parameter's values come from, by its name in the module; buffers found there are read too. Without
  /// it, the values are those that the module holds on rank 0.
  std::optional<Weights> weights;
  /// The type that the model computes in. Without it, Engine::dtype(). Frozen parameters that all have one type, such
  /// as quantised bytes, may keep any.
  std::optional<at::ScalarType> dtype;
  /// Stores and moves the large frozen weights as fp8, which changes them. They still compute in `dtype`.
  bool store_as_fp8 = false;
  /// For Engine::manage: the model is this rank's own, whole and with the values that it holds here. Neither manage()
  /// nor release() is then collective. If it is offloaded and has `weights` in files, it stays in those.
  bool alone = false;
  /// Code that asks for the address of a parameter that is away, as torch::save does, gets an exception. Without this
  /// it gets null, which suits libraries that only compare addresses.
  bool guard_addresses = true;
};

/// A module with parameters to train.
struct TrainedModel {
  torch::nn::Module& module;
  ModelOptions options;
};

/// This rank's memory, in bytes.
struct MemoryReport {
  /// What the engine holds, by purpose. Memory that a machine's ranks share counts in equal parts.
  std::map<std::string, std::int64_t> device;
  std::map<std::string, std::int64_t> host;
  /// The most that the process has held on the device since the last call, activations included. Empty on the CPU.
  std::optional<std::int64_t> peak_device_bytes;
  /// What the engine keeps under `nvme_path`, or reads from a model's own files.
  std::map<std::string, std::int64_t> disk;
};

enum class Reduction : std::uint8_t { Sum, Mean, Max };

/// Gives each parameter a home, on the device or in host memory, whole or as this rank's shard, and brings it to the
/// device while an operator needs it. The model is not changed or wrapped.
///
/// Calls marked "collective" are made by every rank, in the same order. Between them ranks may do as they like: skip
/// a layer, or run a model, save it or write to it alone. The other ranks see a write from their next backward() on.
class Engine {
 public:
  /// Collective. Starts MPI unless the program has.
  explicit Engine(const Config& config = Config::from_environment());
  /// Collective, unless an exception is on its way. Frees everything; the models' parameters are then empty.
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int world_size() const;
  /// This rank's number among those of its machine.
  [[nodiscard]] int local_rank() const;
  /// A model's inputs belong on this device.
  [[nodiscard]] at::Device device() const;
  /// The type of `mixed_precision`, which models compute in and expect of their inputs.
  [[nodiscard]] at::ScalarType dtype() const;
  /// The configuration in force, with dt's choices filled in.
  [[nodiscard]] const Config& config() const;

  /// Collective. Takes over a frozen model: its parameters stop requiring gradients, which still flow through it.
  void manage(torch::nn::Module& module, const ModelOptions& options = {});

  /// Collective. Frees what one call of manage() or prepare() took over, all of which `module` must hold. Those
  /// parameters are then empty, and their optimizer has ended.
  void release(torch::nn::Module& module);

  /// Collective. Takes over a model, and trains those of its parameters that require gradients.
  [[nodiscard]] Optimizer prepare(torch::nn::Module& module, const AdamW& adamw, const ModelOptions& options = {});

  /// Collective. Takes over several models under one gradient norm. Parameters in no group are frozen.
  [[nodiscard]] Optimizer prepare(const std::vector<TrainedModel>& models, const std::vector<ParameterGroup>& groups);

  /// Collective. Adds the gradient of one micro-batch's mean loss, averaged over ranks and accumulation steps. The
  /// gradients go to their homes; `.grad()` stays undefined.
  void backward(const at::Tensor& loss);

  /// What backward() multiplies the loss by, so that fp16 gradients do not vanish. Only gradients of tensors that the
  /// engine does not train show it.
  [[nodiscard]] double loss_scale() const;

  /// Collective, between a step's last backward() and the step. Like torch.nn.utils.clip_grad_norm_, for the trained
  /// ones among `parameters`: returns their gradient's norm, and scales it down to `max_norm`. They must be all or none
  /// of each model's. Optimizer::set_max_grad_norm does the same for a whole optimizer, at no cost.
  double clip_grad_norm(const std::vector<at::Tensor>& parameters, double max_norm);

  /// A model's parameters and buffers by name, each read on demand at the value it then has, as `dtype` if it is
  /// floating point. Trained ones come from their fp32 masters. One rank may read or save them alone.
  /// This is how a managed model is saved. torch::save throws when it meets a parameter that is away.
  [[nodiscard]] Weights weights(const torch::nn::Module& module, at::ScalarType dtype = at::kFloat);

  /// Collective. Combines the ranks' values, element by element.
  [[nodiscard]] std::vector<double> all_reduce(std::vector<double> values, Reduction reduction);
  /// Collective. The ranks' tensors, which have one shape and type, stacked by rank on the device of this one.
  [[nodiscard]] at::Tensor all_gather(const at::Tensor& tensor);
  /// Collective.
  void barrier();

  /// Frees the device memory that caches weights. That cache gives way by itself to an allocation of LibTorch's, so
  /// call it to make room for others. It comes back after the next step. One rank may call it alone.
  /// On one rank, after a micro-batch has failed, it also lets Optimizer::zero_grad discard the unfinished step.
  void trim();

  [[nodiscard]] MemoryReport memory();

 private:
  friend struct runtime::Access;
  std::shared_ptr<runtime::EngineImpl> impl_; // The only owner; optimizers and weights refer to it weakly.
};

} // namespace dt
