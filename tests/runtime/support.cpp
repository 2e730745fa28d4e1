#include "tests/runtime/support.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <malloc.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <string_view>

namespace dt::testing {
namespace {

int from_environment(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : otherwise;
}

} // namespace

DeviceKind accelerator() {
  const char* name = std::getenv("DT_TEST_DEVICE");
  return name != nullptr && std::string_view(name) == "cuda" ? DeviceKind::Cuda : DeviceKind::Sim;
}

int rank() {
  return from_environment("OMPI_COMM_WORLD_RANK", 0);
}

int ranks() {
  return from_environment("OMPI_COMM_WORLD_SIZE", 1);
}

Config paging_config() {
  return {.zero_stage = 3,
          .offload_optimizer_device = Offload::Cpu,
          .offload_param_device = Offload::Cpu,
          .device = accelerator(),
          .weight_cache = 0,
          .bucket_size = 4096};
}

std::vector<Config> placements(DeviceKind device) {
  std::vector<Config> configs;
  for (int stage = 0; stage <= 3; ++stage) {
    for (const Offload optimizer : {Offload::None, Offload::Cpu}) {
      for (const Offload weights : {Offload::None, Offload::Cpu}) {
        Config& config = configs.emplace_back(paging_config());
        config.zero_stage = stage;
        config.offload_optimizer_device = optimizer;
        config.offload_param_device = weights;
        config.device = device;
      }
    }
  }
  return configs;
}

std::string describe(const Config& config) {
  constexpr std::array kPrecisions{"fp32", "fp16", "bf16"};
  std::string text = config.device == DeviceKind::Cpu ? "cpu" : "accelerator";
  text.append("_stage").append(std::to_string(config.zero_stage.value_or(-1)));
  text.append(config.offload_optimizer_device == Offload::Cpu ? "_hostoptimizer" : "");
  text.append(config.offload_param_device == Offload::Cpu ? "_hostweights" : "");
  text.append("_").append(kPrecisions.at(static_cast<std::size_t>(config.mixed_precision)));
  return text.append("_accumulate").append(std::to_string(config.gradient_accumulation_steps));
}

at::Tensor seeded(at::IntArrayRef shape, std::int64_t seed) {
  return at::randn(shape, at::detail::createCPUGenerator(seed));
}

double largest_difference(const at::Tensor& left, const at::Tensor& right) {
  return left.cpu().to(at::kDouble).sub(right.cpu().to(at::kDouble)).abs().max().item<double>();
}

// CUDA's allocator hands out up to 1 MiB more than was asked for, depending on the blocks that it has cached.
std::int64_t device_bytes(at::Device device) {
  const auto stats = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
  return (device.is_cuda() ? stats.requested_bytes : stats.allocated_bytes)[0].current;
}

std::int64_t host_bytes() {
  malloc_trim(0);
  std::ifstream rollup("/proc/self/smaps_rollup");
  std::int64_t total = 0;
  for (std::string word; rollup >> word;) {
    if (std::int64_t kibibytes = 0; (word == "Pss_Anon:" || word == "Pss_Shmem:") && rollup >> kibibytes) {
      total += kibibytes * 1024;
    }
  }
  return total;
}

} // namespace dt::testing
