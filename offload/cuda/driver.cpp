#include "offload/cuda/driver.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>

namespace dt::offload::cuda {
namespace {

/// NVML sees them all, whatever CUDA_VISIBLE_DEVICES says.
bool machine_has_gpu() {
  void* const nvml = ::dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  auto* const start = nvml != nullptr ? reinterpret_cast<int (*)()>(::dlsym(nvml, "nvmlInit_v2")) : nullptr;
  unsigned count = 0;
  return start != nullptr && start() == 0 &&
         reinterpret_cast<int (*)(unsigned*)>(::dlsym(nvml, "nvmlDeviceGetCount_v2"))(&count) == 0 && count > 0;
}

} // namespace

std::optional<std::string> chosen_gpus() {
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  return list != nullptr ? std::optional<std::string>(list) : std::nullopt;
}

void* driver_function(const char* name) {
  static void* const library = ::dlopen("libcuda.so.1", RTLD_LAZY);
  return library != nullptr ? ::dlsym(library, name) : nullptr;
}

std::optional<Driver> driver_with_gpu() {
  // These are CUresult's values, whose header a build without CUDA does not have.
  constexpr int kStubLibrary = 34;
  constexpr int kNoDevice = 100;
  // A driver that is broken fails before it looks at the variable. The last is Slurm's word for a job without GPUs.
  const std::optional<std::string> chosen = chosen_gpus();
  if (chosen == "" || chosen == "-1" || chosen == "NoDevFiles") {
    return std::nullopt;
  }
  auto* const start = reinterpret_cast<int (*)(unsigned)>(driver_function("cuInit"));
  auto* const get_version = reinterpret_cast<int (*)(int*)>(driver_function("cuDriverGetVersion"));
  const int status = start != nullptr && get_version != nullptr ? start(0) : kNoDevice;
  Driver driver{.wrong_choice = status == kNoDevice && get_version != nullptr && chosen && machine_has_gpu()};
  if ((status == kNoDevice && !driver.wrong_choice) || status == kStubLibrary) {
    return std::nullopt;
  }
  get_version(&driver.cuda_version);
  return driver;
}

std::string version_text(int cuda_version) {
  return fmt::format("{}.{}", cuda_version / 1000, cuda_version % 1000 / 10);
}

} // namespace dt::offload::cuda
