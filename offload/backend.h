#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace dt::offload {

/// What an exact update in bf16 reads and writes for each parameter: 12 bytes of state twice, and 2 of gradient.
inline constexpr std::int64_t kHostUpdateBytes = 26;

/// A simulated GPU of up to this size stands for no real one. It has nothing of CUDA's to allow for, and only the bytes
/// of tensors count against it.
inline constexpr std::int64_t kLargestToyGpu = std::int64_t{1} << 30;
/// What a GPU loses to its context, before a budget is taken of what is free.
inline constexpr std::int64_t kContextBytes = std::int64_t{384} << 20;

/// Time on the host, in seconds. A modelled clock is one for each thread and moves only when told; a real one needs
/// no telling.
struct HostClock {
  std::function<double()> now = [] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  /// This thread has waited for something that another finished at that time.
  std::function<void(double)> reach = [](double) {};
  /// This thread has read and written that many bytes of host memory.
  std::function<void(std::int64_t)> spend = [](std::int64_t) {};
  /// This thread has moved that many bytes to or from the disk.
  std::function<void(std::int64_t)> spend_disk = [](std::int64_t) {};
  /// This thread has packed that many bytes into pinned memory.
  std::function<void(std::int64_t)> spend_staging = [](std::int64_t) {};
  bool is_modelled = false;
};

/// What decides a GPU's kernels, and so their workspaces. Both are 0 for the CPU.
struct Architecture {
  /// The compute capability is its major number times 10, plus its minor.
  int compute_capability = 0;
  int multiprocessors = 0;
};

/// The little about a device that LibTorch's device-generic API does not cover.
struct Backend {
  c10::Device device = c10::kCPU;
  /// Bytes that this rank may hold on the device, where there is a limit.
  std::optional<std::int64_t> budget;
  /// On the CPU, operators read weights in their homes and gradients are summed from where autograd left them. A
  /// benchmark turns that off, so that a run on the CPU pages, gathers and packs as one on a GPU does.
  bool works_in_place = false;
  /// Makes a range of host memory fit for asynchronous copies. Returns false if that is refused.
  std::function<bool(void*, std::size_t)> pin = [](void*, std::size_t) { return true; };
  std::function<void(void*)> unpin = [](void*) {};
  /// Undoes what opening the device did to the process.
  std::function<void()> close = [] {};
  HostClock clock;
  /// Runs work that reads or writes the contents of homes, buffers or files. See Memory::access.
  std::function<void(c10::function_ref<void()>)> access = [](c10::function_ref<void()> work) { work(); };
  Architecture architecture;
  /// Why LibTorch's allocator has no expandable segments, and so cannot use the gaps between its blocks. Empty if it
  /// has.
  std::string why_fragmenting;
  /// Whether what the allocator reserves around tensors counts against the budget.
  bool counts_gaps = true;
  /// How often the allocator has run out, and nothing gave way.
  std::function<std::int64_t()> refusals = [] { return 0; };
  /// Has a function called after each allocation, or none. Only CUDA can do this and the next.
  std::function<void(std::function<void()>)> observe;
  /// Lets the allocator pass the budget from now on.
  std::function<void()> lift_budget;
};

struct BackendRequest {
  std::optional<std::int64_t> budget;
  /// The ranks that use this GPU, this one included.
  int sharers = 1;
  /// The name of the simulated device's profile, if any.
  std::string card;
  /// It takes the place of the profile's architecture, where the profile stands for a real GPU.
  Architecture architecture;
  /// The ranks that divide the profile's host among them.
  int host_sharers = 1;
  /// Only the bytes of tensors count against the budget.
  bool is_toy = false;
};

[[nodiscard]] Backend open_cpu(const BackendRequest& request);
/// It is a CUDA GPU in a process that has the stand-in for that (simulator/cuda_card.h), once a card has been taken.
[[nodiscard]] Backend open_simulator(const BackendRequest& request);

/// What the user has set of LibTorch's allocator, in a variable or by a call.
[[nodiscard]] std::string allocator_settings();
/// Backend::why_fragmenting, as far as the user's settings of the allocator decide it.
[[nodiscard]] std::string why_settings_fragment();

/// How much of a GPU's free memory LibTorch's allocator may have. NCCL, cuBLAS and lazily loaded kernels take the
/// rest.
[[nodiscard]] std::int64_t budget_within(std::int64_t free_bytes);

struct CudaObstacle {
  std::string reason;
  /// Empty where there is no GPU that its user would expect dt to take.
  std::string remedy;
};

/// Why CUDA cannot be used, or nothing if it can. It starts the driver, but makes no context.
[[nodiscard]] std::optional<CudaObstacle> cuda_unavailable();

struct CudaCard {
  /// Equal for two ranks exactly when they have one GPU, whatever CUDA_VISIBLE_DEVICES shows each.
  std::string uuid;
  std::optional<CudaObstacle> obstacle;
};

/// Makes a visible GPU the current device: one for each local rank, in turn where there are too few. A machine's
/// only rank gives none, and keeps the device that its program has chosen.
[[nodiscard]] CudaCard take_cuda_card(std::optional<int> local_rank);
/// Opens that GPU, and holds LibTorch's allocator to the budget. Ranks that share it divide what is free, so all must
/// have taken theirs before.
[[nodiscard]] Backend open_cuda(const BackendRequest& request);

} // namespace dt::offload
