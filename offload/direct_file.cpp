#include "offload/direct_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "offload/io_pool.h"

namespace dt::offload {

DirectFile::DirectFile(int descriptor, std::string name) : DirectFile(descriptor, std::move(name), true) {}

DirectFile::DirectFile(int descriptor, std::string name, bool direct)
    : descriptor_(descriptor), name_(std::move(name)) {
  if (!descriptor_.is_open()) {
    const int code = errno;
    throw std::system_error(code, std::generic_category(), "cannot open " + name_);
  }
  if (direct) {
    fcntl(descriptor, F_SETFL, O_DIRECT);
  }
}

// A duplicate would share its flags with the original, so it serves only where there is no /proc.
DirectFile DirectFile::reopen(int descriptor, std::string name) {
  const int again = open(("/proc/self/fd/" + std::to_string(descriptor)).c_str(), O_RDONLY | O_CLOEXEC);
  return {again >= 0 ? again : fcntl(descriptor, F_DUPFD_CLOEXEC, 0), std::move(name), again >= 0};
}

// Some file systems accept the flag and then refuse the transfer, or want larger blocks.
void DirectFile::recover(const char* action, bool& buffered) const {
  const int code = errno;
  if ((code == EINVAL || code == EFAULT) && !std::exchange(buffered, true)) {
    fcntl(descriptor(), F_SETFL, 0);
  } else if (code != EINTR) {
    throw std::system_error(code, std::generic_category(), std::string("cannot ") + action + " " + name_);
  }
}

std::byte* DirectFile::read(std::int64_t offset, std::int64_t bytes, std::byte* blocks) const {
  const std::int64_t begin = block_floor(offset);
  const std::int64_t end = block_ceiling(offset + bytes);
  bool buffered = false;
  for (std::int64_t at = begin; at < offset + bytes;) { // The file may end within the last block.
    const ssize_t count = pread(descriptor(), blocks + (at - begin), end - at, at);
    if (count == 0) {
      return nullptr;
    }
    if (count < 0) {
      recover("read", buffered);
    } else {
      at += count;
    }
  }
  return blocks + (offset - begin);
}

void DirectFile::write(std::int64_t offset, std::int64_t bytes, const std::byte* blocks) const {
  const std::int64_t begin = block_floor(offset);
  const std::int64_t end = block_ceiling(offset + bytes);
  bool buffered = false;
  for (std::int64_t at = begin; at < end;) {
    const ssize_t count = pwrite(descriptor(), blocks + (at - begin), end - at, at);
    if (count < 0) {
      recover("write", buffered);
    } else {
      at += count;
    }
  }
}

} // namespace dt::offload
