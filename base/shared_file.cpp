#include "base/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <sstream>

namespace dt {
namespace {

std::string identity(const struct stat& status) {
  return std::to_string(status.st_dev) + ":" + std::to_string(status.st_ino);
}

} // namespace

std::optional<SharedFile> SharedFile::create(std::int64_t bytes) {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &limit);
  if (static_cast<rlim_t>(bytes) > limit.rlim_cur) { // Trying would end the process with SIGXFSZ.
    return std::nullopt;
  }
  SharedFile file(memfd_create("dt", MFD_CLOEXEC));
  if (!file.descriptor_.is_open() || ftruncate(file.descriptor(), bytes) != 0) {
    return std::nullopt;
  }
  return file;
}

std::optional<SharedFile> SharedFile::open(const std::string& address) {
  std::string path;
  std::string expected;
  std::istringstream(address) >> path >> expected;
  // In another PID namespace the path may name some unrelated file, so it is checked before it is opened.
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || identity(status) != expected) {
    return std::nullopt;
  }
  SharedFile file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file.descriptor_.is_open()) {
    return std::nullopt;
  }
  return file;
}

std::string SharedFile::address() const {
  struct stat status{};
  fstat(descriptor(), &status);
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(descriptor()) + " " + identity(status);
}

} // namespace dt
