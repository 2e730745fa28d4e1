#include "simulator/cuda/cards.h"

#include <cuda.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string>

#include "simulator/cuda/capacity.h"
#include "simulator/cuda/log.h"
#include "simulator/cuda/settings.h"

namespace dt::stand_in {
namespace {

std::atomic<bool> started;
bool forked_after_start = false;
std::array<std::atomic<bool>, kMostCards> contexts;

/// A GPU's UUID is zeros but for its last byte, which is one more than its number.
bool names_card(const std::string& entry, int card) {
  std::array<char, 48> uuid{};
  std::snprintf(uuid.data(), uuid.size(), "GPU-00000000-0000-0000-0000-%012x", card + 1);
  return entry == std::to_string(card) || entry == uuid.data();
}

std::vector<int> choose_cards() {
  std::vector<int> all;
  for (int card = 0; card < settings().cards; ++card) {
    all.push_back(card);
  }
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) {
    return all;
  }
  std::vector<int> chosen;
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const auto card = std::ranges::find_if(all, [&](int number) { return names_card(entry, number); });
    if (card == all.end() || std::ranges::count(chosen, *card) > 0) {
      break; // CUDA ignores such an entry, and all after it.
    }
    chosen.push_back(*card);
  }
  return chosen;
}

/// The size of a multiprocessor, from the table of compute capabilities in CUDA's programming guide.
struct Multiprocessor {
  int threads;
  int shared_kib;
};

Multiprocessor multiprocessor_of(int capability) {
  if (capability < 80) {
    return capability == 75 ? Multiprocessor{1024, 64} : Multiprocessor{2048, 96};
  }
  if (capability == 80) {
    return {2048, 163};
  }
  return capability == 90 || capability == 100 ? Multiprocessor{2048, 227} : Multiprocessor{1536, 99};
}

[[gnu::destructor]] void log_at_exit() {
  if (!forked_after_start && std::ranges::any_of(contexts, [](const auto& made) { return made.load(); })) {
    log_counts();
  }
}

} // namespace

const std::vector<int>& visible_cards() {
  static const auto* const cards = new std::vector<int>(choose_cards());
  return *cards;
}

bool is_device(int device) {
  return device >= 0 && device < std::ssize(visible_cards());
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

bool has_context(int device) {
  return is_device(device) && contexts.at(device);
}

cudaError_t enter_driver(const char* call) {
  if (forked_after_start) {
    return refuse(cudaErrorInitializationError, call, "the process was forked after CUDA had started");
  }
  if (visible_cards().empty()) {
    return fail(cudaErrorNoDevice);
  }
  if (!started && !started.exchange(true)) {
    ::pthread_atfork(nullptr, nullptr, [] { forked_after_start = true; });
  }
  return cudaSuccess;
}

cudaError_t enter_context(const char* call) {
  if (const cudaError_t error = enter_driver(call)) {
    return error;
  }
  std::atomic<bool>& made = contexts.at(current_device());
  if (!made && !made.exchange(true)) {
    const int card = visible_cards().at(current_device());
    if (!take_from_card(card, settings().context_bytes)) {
      made = false;
      return fail(cudaErrorMemoryAllocation);
    }
    log_event("context", ", \"card\": " + std::to_string(card));
  }
  return cudaSuccess;
}

cudaDeviceProp properties_of(int device) {
  const int capability = settings().capability;
  const int card = visible_cards().at(device);
  const auto [threads, shared_kib] = multiprocessor_of(capability);
  cudaDeviceProp found{};
  found.major = capability / 10;
  found.minor = capability % 10;
  std::snprintf(found.name, sizeof found.name, "dt stand-in sm_%d", capability);
  found.uuid.bytes[15] = static_cast<char>(card + 1);
  found.pciBusID = card + 1;
  found.totalGlobalMem = settings().memory_bytes;
  found.totalConstMem = 64 << 10;
  found.l2CacheSize = 4 << 20;
  found.memoryBusWidth = 192;

  found.multiProcessorCount = capability >= 90 ? 132 : 28;
  found.maxThreadsPerMultiProcessor = threads;
  found.maxBlocksPerMultiProcessor = 16;
  found.regsPerMultiprocessor = found.regsPerBlock = 64 << 10;
  found.sharedMemPerBlock = 48 << 10;
  found.sharedMemPerBlockOptin = shared_kib << 10;
  found.sharedMemPerMultiprocessor = (shared_kib + (capability < 80 ? 0 : 1)) << 10;
  found.warpSize = 32;
  found.maxThreadsPerBlock = 1024;
  std::ranges::copy(std::array{1024, 1024, 64}, found.maxThreadsDim);
  std::ranges::copy(std::array{0x7FFFFFFF, 0xFFFF, 0xFFFF}, found.maxGridSize);

  found.asyncEngineCount = 2;
  found.concurrentKernels = found.cooperativeLaunch = 1;
  found.unifiedAddressing = found.canMapHostMemory = found.hostRegisterSupported = 1;
  return found;
}

cudaError_t read_attribute(int* value, int attribute, int device) {
  if (const cudaError_t error = enter_driver("cuDeviceGetAttribute")) {
    return error;
  }
  if (!is_device(device)) {
    return refuse(cudaErrorInvalidDevice, "cuDeviceGetAttribute", "there is no such device");
  }
  const cudaDeviceProp card = properties_of(device);
  const std::initializer_list<std::pair<int, int>> known{
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrComputeCapabilityMinor, card.minor},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, card.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, card.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.sharedMemPerMultiprocessor},
      // WSL2 claims both of these even where mapping then fails.
      {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
      {CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 1}};
  const auto* const entry = std::ranges::find(known, attribute, &std::pair<int, int>::first);
  *value = entry != known.end() ? entry->second : 0;
  return cudaSuccess;
}

void* new_handle() {
  static std::atomic<std::uintptr_t> last = 0x1000;
  return reinterpret_cast<void*>(last += 16); // NOLINT(performance-no-int-to-ptr)
}

} // namespace dt::stand_in
