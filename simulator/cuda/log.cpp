#include "simulator/cuda/log.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>

#include "simulator/cuda/settings.h"

namespace dt::stand_in {
namespace {

constexpr std::array kCountNames{"kernels",
                                 "products",
                                 "cudnn_calls",
                                 "collectives",
                                 "uploaded_bytes",
                                 "downloaded_bytes",
                                 "pageable_bytes",
                                 "host_waits",
                                 "mallocs",
                                 "maps",
                                 "failed_allocations",
                                 "out_of_memory_errors",
                                 "failed_pins",
                                 "peak_device_bytes",
                                 "peak_pinned_bytes",
                                 "largest_workspace_bytes"};
static_assert(kCountNames.size() == static_cast<std::size_t>(Count::LargestWorkspaceBytes) + 1);

std::array<std::atomic<std::size_t>, kCountNames.size()> counts;

} // namespace

void count(Count what, std::size_t amount) {
  counts.at(static_cast<std::size_t>(what)) += amount;
}

void count_peak(Count what, std::size_t value) {
  std::atomic<std::size_t>& peak = counts.at(static_cast<std::size_t>(what));
  for (std::size_t seen = peak; seen < value && !peak.compare_exchange_weak(seen, value);) {
  }
}

/// A test looks this up to count the kernels of a part of its work.
extern "C" std::size_t dt_stand_in_kernels() {
  return counts.at(static_cast<std::size_t>(Count::Kernels));
}

void log_event(const char* event, const std::string& fields) {
  const int file = ::open(settings().log.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0644);
  if (file >= 0) {
    ::dprintf(file, "{\"event\": \"%s\", \"pid\": %d%s}\n", event, ::getpid(), fields.c_str());
    ::close(file);
  } else if (!settings().log.empty()) {
    std::perror("CUDA_STAND_IN_LOG");
  }
}

void log_counts() {
  std::string fields;
  for (std::size_t index = 0; index < counts.size(); ++index) {
    fields += std::string(", \"") + kCountNames.at(index) + "\": " + std::to_string(counts.at(index));
  }
  log_event("exit", fields);
}

cudaError_t& last_error() {
  thread_local cudaError_t error = cudaSuccess;
  return error;
}

cudaError_t fail(cudaError_t error) {
  return last_error() = error;
}

void log_refusal(const char* call, const char* reason) {
  log_event("refused", std::string(R"(, "call": ")") + call + R"(", "reason": ")" + reason + '"');
}

cudaError_t refuse(cudaError_t error, const char* call, const char* reason) {
  log_refusal(call, reason);
  return fail(error);
}

} // namespace dt::stand_in
