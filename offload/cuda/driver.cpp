#include "offload/cuda/driver.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <cstdlib>
#include <string_view>

namespace dt::offload::cuda {

void* driver_function(const char* name) {
  static void* const library = ::dlopen("libcuda.so.1", RTLD_LAZY);
  return library != nullptr ? ::dlsym(library, name) : nullptr;
}

std::optional<Driver> driver_with_gpu() {
  // These are CUresult's values, whose header a build without CUDA does not have.
  constexpr int kStubLibrary = 34;
  constexpr int kNoDevice = 100;
  // A driver that is broken fails before it looks at this variable.
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
      visible != nullptr && (*visible == '\0' || std::string_view(visible) == "-1")) {
    return std::nullopt;
  }
  auto* const start = reinterpret_cast<int (*)(unsigned)>(driver_function("cuInit"));
  auto* const get_version = reinterpret_cast<int (*)(int*)>(driver_function("cuDriverGetVersion"));
  const int status = start != nullptr && get_version != nullptr ? start(0) : kNoDevice;
  if (status == kNoDevice || status == kStubLibrary) {
    return std::nullopt;
  }
  Driver driver;
  get_version(&driver.cuda_version);
  return driver;
}

std::string version_text(int cuda_version) {
  return fmt::format("{}.{}", cuda_version / 1000, cuda_version % 1000 / 10);
}

} // namespace dt::offload::cuda
