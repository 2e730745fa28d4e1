#pragma once

#include <cstdint>
#include <string>

#include "dt/config.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

/// The variable that marks the rehearsing process, and holds its HardwareBudget.
inline constexpr const char* kRehearsalVariable = "DT_REHEARSAL";

/// What a run has to fit into. Where ranks or machines differ, it is the least of any.
struct HardwareBudget {
  int ranks = 1;
  int local_ranks = 1;
  DeviceKind device = DeviceKind::Cpu;
  /// The profile that times are modelled on.
  std::string card;
  /// Each rank has this much of the device: a simulated GPU's size, or else the budget.
  std::int64_t device_bytes = 0;
  /// Each machine has this much host memory.
  std::int64_t host_bytes = 0;
  /// What each rank's process holds before it has a model.
  std::int64_t process_bytes = 0;
  /// This is the architecture of the GPU itself, which need not be the profile's.
  offload::Architecture architecture;
  /// Whether the allocator has no expandable segments.
  bool fragments = false;
  /// The run is a script's, on LibTorch's own allocator and with its workspaces, so the budget needs no slack.
  bool is_script = false;

  /// Collective.
  [[nodiscard]] static HardwareBudget measure(const RankContext& rank, const Config& resolved);
  [[nodiscard]] static HardwareBudget of_rehearsal();
  [[nodiscard]] std::string text() const;

  [[nodiscard]] bool on_cpu() const { return device == DeviceKind::Cpu; }
  /// A simulated GPU of 1 GiB or less stands for no real one, and so has nothing of CUDA's to allow for.
  [[nodiscard]] bool has_cuda() const;
  /// What is left for tensors and the gaps between them, once CUDA's context and workspaces have had their reserve.
  [[nodiscard]] std::int64_t usable_device_bytes() const;
  /// The least `device_bytes` of which this much is usable.
  [[nodiscard]] std::int64_t device_bytes_for(std::int64_t usable) const;
  /// What is left once CUDA's libraries, which load their kernels on first use, have had their reserve.
  [[nodiscard]] std::int64_t usable_host_bytes() const;
  /// What a machine's processes hold while they train, beside what their engines count.
  [[nodiscard]] std::int64_t host_overhead() const;
};

} // namespace dt::runtime
