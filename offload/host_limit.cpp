#include "offload/host_limit.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace dt::offload {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();

/// The number after `key` at the start of a line, or without a key the file's first word.
std::optional<std::int64_t> read_number(const fs::path& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string first;
    std::int64_t value = 0;
    if ((key.empty() || (words >> first && first == key)) && words >> value) {
      return value;
    }
  }
  return std::nullopt;
}

struct CgroupFiles {
  const char* mount;
  const char* limit;
  /// Past it the kernel throttles the processes, and a run that cannot swap stands still. Slurm sets it.
  const char* throttle;
  const char* usage;
  const char* cache_prefix;
};
constexpr CgroupFiles kVersion1{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.limit_in_bytes",
                                "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kVersion2{"sys/fs/cgroup", "memory.max", "memory.high", "memory.current", ""};

std::int64_t room_in(const fs::path& folder, const CgroupFiles& files) {
  const std::int64_t limit = std::min(read_number(folder / files.limit).value_or(kUnlimited),
                                      read_number(folder / files.throttle).value_or(kUnlimited));
  if (limit == kUnlimited) {
    return kUnlimited;
  }
  std::int64_t used = read_number(folder / files.usage).value_or(0);
  for (const char* cache : {"active_file", "inactive_file"}) { // The page cache gives way.
    used -= read_number(folder / "memory.stat", std::string(files.cache_prefix) + cache).value_or(0);
  }
  return limit - std::clamp<std::int64_t>(used, 0, limit);
}

} // namespace

std::int64_t available_host_memory(const fs::path& root) {
  const auto kibibytes = read_number(root / "proc/meminfo", "MemAvailable:");
  std::int64_t room = kibibytes ? *kibibytes * 1024 : kUnlimited;

  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version2 = line.starts_with("0::");
    const std::size_t slash = line.find('/');
    if (slash == std::string::npos || (!version2 && line.find(":memory:") == std::string::npos)) {
      continue;
    }
    const CgroupFiles& files = version2 ? kVersion2 : kVersion1;
    fs::path folder = root / files.mount;
    room = std::min(room, room_in(folder, files));
    for (const fs::path& part : fs::path(line.substr(slash + 1))) { // Every ancestor's limit binds too.
      folder /= part;
      room = std::min(room, room_in(folder, files));
    }
  }
  return room;
}

} // namespace dt::offload
