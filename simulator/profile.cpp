#include "simulator/profile.h"

#include <stdexcept>

namespace dt::sim {

const std::vector<Profile>& profiles() {
  static const std::vector<Profile> all{
      Profile{},
      {.name = "rtx-4090",
       .capacity = std::int64_t{24} << 30,
       .compute_capability = 89,
       .multiprocessors = 128,
       .half_flops = 165e12,
       .float_flops = 82.6e12,
       .memory_bytes = 1008e9},
      {.name = "rtx-3060",
       .capacity = std::int64_t{12} << 30,
       .compute_capability = 86,
       .multiprocessors = 28,
       .half_flops = 25.5e12,
       .float_flops = 12.7e12,
       .memory_bytes = 360e9},
      {.name = "t4",
       .capacity = std::int64_t{15} << 30,
       .compute_capability = 75,
       .multiprocessors = 40,
       .half_flops = 65e12,
       .float_flops = 8.1e12,
       .memory_bytes = 320e9,
       .upload_bytes = 12e9,
       .download_bytes = 12e9},
  };
  return all;
}

const Profile& profile_named(std::string_view name) {
  std::string known;
  for (const Profile& profile : profiles()) {
    if (profile.name == name) {
      return profile;
    }
    known += (known.empty() ? "" : ", ") + profile.name;
  }
  throw std::invalid_argument("no simulated GPU is named \"" + std::string(name) + "\"; choose from " + known);
}

const Profile& nearest_profile(int compute_capability, std::int64_t bytes) {
  if (compute_capability > 0 && compute_capability < 80) {
    return profile_named("t4");
  }
  if (bytes > std::int64_t{32} << 30) {
    return profile_named("a100-80gb");
  }
  return profile_named(bytes > std::int64_t{16} << 30 ? "rtx-4090" : "rtx-3060");
}

} // namespace dt::sim
