#include "simulator/simulator.h"

#include "simulator/backend.h"
#include "simulator/machine.h"
#include "simulator/operators.h"

#include <malloc.h>

#include <cstdlib>
#include <mutex>

namespace dt::sim {

c10::Device install(const Options& options) {
  const Profile& profile = options.profile;
  TORCH_CHECK(options.capacity >= 0 && options.pinned_capacity >= 0, "sim: a capacity cannot be negative");
  for (const double rate :
       {profile.half_flops, profile.float_flops, profile.memory_bytes, profile.upload_bytes, profile.download_bytes,
        profile.staging_bytes, profile.host_update_elements, profile.disk_bytes}) {
    TORCH_CHECK(rate > 0, "sim: every rate of the profile \"", profile.name, "\" must be positive");
  }
  TORCH_CHECK(profile.launch_seconds >= 0, "sim: launch_seconds cannot be negative");

  static std::once_flag registered;
  std::call_once(registered, [] {
    // Device memory comes from the heap. Freed blocks must go back to the system, or they would count as the host's.
    ::mallopt(M_MMAP_THRESHOLD, 256 << 10);
    // Where it sees a GPU, LibTorch pins memory through CUDA for every device, and the process then cannot fork.
    ::setenv("CUDA_VISIBLE_DEVICES", "", /*replace=*/1);
    register_backend();
    register_operators();
  });
  machine().configure(options);
  return device();
}

Options options() {
  return machine().options();
}

void on_shortage(bool (*relieve)(std::int64_t bytes)) {
  machine().relieve = relieve;
}

std::int64_t take_largest_result() {
  return machine().take_largest_result();
}

bool register_host_memory(void* data, std::size_t bytes) {
  return machine().register_host({address_of(data), address_of(data) + bytes});
}

void unregister_host_memory(void* data) {
  machine().unregister_host(address_of(data));
}

RaceLog::RaceLog() {
  machine().open_race_log();
}

RaceLog::~RaceLog() {
  machine().close_race_log();
}

std::vector<std::string> RaceLog::take() {
  return machine().take_races();
}

} // namespace dt::sim
