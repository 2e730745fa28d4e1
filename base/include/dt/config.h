#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace dt {

enum class DeviceKind : std::uint8_t { Auto, Cuda, Cpu, Sim };
enum class Offload : std::uint8_t { Auto, None, Cpu, Nvme };
enum class Precision : std::uint8_t { Fp32, Fp16, Bf16 };

/// A Config says how an engine runs. A field has the name and the meaning of dt_launch's flag; an empty one is left to
/// dt.
struct Config {
  std::optional<int> zero_stage;
  Offload offload_optimizer_device = Offload::Auto;
  Offload offload_param_device = Offload::Auto;
  Precision mixed_precision = Precision::Fp32;
  int gradient_accumulation_steps = 1;
  DeviceKind device = DeviceKind::Auto;
  /// This is the budget in bytes for each rank. On the simulated device it is the size of the GPU.
  std::optional<std::int64_t> device_memory;
  /// This is the budget in bytes for each machine.
  std::optional<std::int64_t> host_memory;
  /// At most this many bytes of device memory keep paged weights between uses. The default is what a step leaves of
  /// the budget.
  std::optional<std::int64_t> weight_cache;
  /// This many bytes of weights move as one transfer. A larger parameter is never split.
  std::optional<std::int64_t> bucket_size;
  /// The timeline of the first ten steps is written to this file, which Perfetto opens.
  std::string trace;
  /// The inputs that dt::recompute keeps wait here for backward. It cannot be Nvme.
  Offload offload_activation_device = Offload::Auto;
  /// What is offloaded to Nvme goes into this folder. dt writes state to disk nowhere else.
  std::string nvme_path;
  /// At most this many bytes of each machine's memory keep offloaded frozen weights. The rest are read from
  /// their files when they are needed.
  std::optional<std::int64_t> frozen_host_memory;
  /// At most this many bytes of each machine's memory keep optimizer state that is offloaded to Nvme.
  std::optional<std::int64_t> optimizer_host_memory;
  /// The simulated device stands for this GPU, such as "rtx-4090", and a plan's times are modelled on it.
  std::string card;
  /// A rank waits this many seconds for another before it ends the job. With 0 it waits for ever.
  int stall_timeout = 1800;
  /// Makes LibTorch use deterministic algorithms, for the rest of the process, so that a run on CUDA repeats bit for
  /// bit.
  bool deterministic = false;
  /// This part of an AdamW whose state is in host memory, from 0 to 1, streams through the GPU for its update. The
  /// host updates the rest meanwhile.
  std::optional<double> device_update_share;
  /// At most this many bytes of each machine's memory hold gradients that wait for the host. There is always room for
  /// four buckets.
  std::optional<std::int64_t> gradient_queue;
  /// Engine::backward updates each bucket as soon as it has its gradient, and no gradients are kept. A step whose loss
  /// is not finite is skipped. If only its gradient is not, NonFiniteGradient is thrown with the weights spoilt.
  bool update_in_backward = false;

  /// Returns the defaults, overridden by what dt_launch was told: it passes `--zero_stage` as DT_ZERO_STAGE, and so on.
  [[nodiscard]] static Config from_environment();

  /// Sets a field from the text of its flag, as in `set("device_memory", "8GiB")`. Throws InputError.
  void set(std::string_view name, std::string_view value);

  /// Throws InputError if a field is out of its range.
  void validate() const;

  bool operator==(const Config&) const = default;
};

} // namespace dt
