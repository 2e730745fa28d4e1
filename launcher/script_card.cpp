#include "launcher/script_card.h"

#include <dt/config.h>
#include <dt/errors.h>

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "base/environment.h"
#include "launcher/sandbox.h"
#include "offload/backend.h"
#include "simulator/cuda_card.h"

namespace dt::launcher {
namespace {

constexpr const char* kCapability = "CUDA_STAND_IN_CAPABILITY";
/// A toy GPU is held to its size by counting tensors, and needs room for the allocator's blocks around them.
constexpr std::int64_t kRoomForToyGpu = std::int64_t{4} << 30;
/// Each convolution then takes all the workspace that dt allows it.
constexpr std::int64_t kBoundlessMiB = 1 << 20;

void export_setting(const char* name, std::int64_t value) {
  ::setenv(name, std::to_string(value).c_str(), 1);
}

/// Returns an empty path for a dt that was built without CUDA. The folder lies beside that of the programs.
std::filesystem::path stand_in_folder() {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path() / "cuda_stand_in";
  std::error_code ignored;
  return std::filesystem::exists(folder / "libcuda.so.1", ignored) ? folder : "";
}

const sim::Profile& profile_for(const Config& config) try {
  return config.card.empty() ? sim::nearest_profile(0, config.device_memory.value_or(sim::Profile().capacity))
                             : sim::profile_named(config.card);
} catch (const std::invalid_argument& error) {
  throw InputError(
      fmt::format("--card: {}. For another GPU, pass the nearest, and its --device_memory.", error.what()));
}

/// Describes this machine's GPU as a simulated one with the same budget.
void export_own_gpu(const CommandLine& line) {
  if (!line.gpu_ids.empty()) {
    ::setenv("CUDA_VISIBLE_DEVICES", line.gpu_ids.c_str(), 1);
  }
  auto obstacle = offload::cuda_unavailable();
  obstacle = obstacle ? obstacle : offload::take_cuda_card(std::nullopt).obstacle;
  if (obstacle) {
    throw InputError(
        fmt::format("--dry_run has no GPU to plan for: {}. Name one with --card, or give its size with "
                    "--device_memory.",
                    obstacle->reason));
  }
  const offload::Backend gpu = offload::open_cuda({});
  const std::int64_t budget = gpu.budget.value_or(0);
  const std::int64_t outside = offload::kContextBytes + (kRoomForToyGpu - offload::budget_within(kRoomForToyGpu));
  export_setting("DT_DEVICE_MEMORY", budget + outside);
  export_setting(kCapability, gpu.architecture.compute_capability);
  ::setenv("DT_CARD", sim::nearest_profile(gpu.architecture.compute_capability, budget).name.c_str(), 1);
}

} // namespace

void prepare_dry_run(const CommandLine& line, const Job& job) {
  if (job.launched) {
    throw InputError(
        "a script's dry run starts its ranks itself. Run it without mpirun or srun, with --num_processes.");
  }
  if (stand_in_folder().empty()) {
    throw InputError("a script's dry run needs a dt that was built against a torch for CUDA, though it needs no GPU.");
  }
  Config config = Config::from_environment();
  for (const auto& [name, value] : line.settings) {
    config.set(name, value);
  }
  if (config.device == DeviceKind::Cpu) {
    throw InputError("a script's dry run plans for a GPU. Leave --device cpu out, and name one with --card.");
  }
  enter_sandbox(line.command, line.num_processes > 1);
  if (config.device != DeviceKind::Sim && config.card.empty() && !config.device_memory) {
    export_own_gpu(line);
  }
}

void export_simulated_card(const CommandLine& line, const Job& job) {
  if (line.dry_run) {
    ::setenv("DT_DEVICE", "sim", 1);
  }
  const Config config = Config::from_environment();
  const std::filesystem::path folder = stand_in_folder();
  if (config.device != DeviceKind::Sim || folder.empty()) {
    return;
  }
  const sim::Profile& profile = profile_for(config);
  if (line.dry_run) {
    ::setenv("DT_CARD", profile.name.c_str(), 1);
  }
  const std::int64_t size = config.device_memory.value_or(profile.capacity);
  const std::int64_t mib = (size > offload::kLargestToyGpu ? size : kRoomForToyGpu) >> 20;
  export_setting("CUDA_STAND_IN_MEMORY_MIB", mib);
  export_setting("CUDA_STAND_IN_CARDS", job.launched ? job.local_size.value_or(job.size.value_or(1)) : 1);
  export_setting("CUDA_STAND_IN_VALUE_MIB", line.dry_run ? std::int64_t{sim::kSmallTensorBytes >> 20} : kBoundlessMiB);
  ::setenv(kCapability, std::to_string(profile.compute_capability).c_str(), /*replace=*/0);
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  if (line.dry_run) {
    export_setting("CUDA_STAND_IN_OVERCOMMIT", 1);
    export_setting("CUDA_STAND_IN_WORKSPACE_MIB", kBoundlessMiB);
    export_setting("DT_DRY_RUN_STEPS", line.dry_run_steps.value_or(4));
  }
  // The Python package takes the first entry of both off again, so that the script's own children have no stand-in.
  for (const auto& [variable, first] :
       {std::pair{"LD_PRELOAD", std::filesystem::path("libcuda.so.1")}, {"LD_LIBRARY_PATH", folder}}) {
    const std::string rest = environment_variable(variable);
    ::setenv(variable, (first.string() + (rest.empty() ? "" : ":" + rest)).c_str(), 1);
  }
}

} // namespace dt::launcher
