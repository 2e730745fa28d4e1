#include "base/file.h"

#include <dt/errors.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace dt {
namespace {

[[noreturn]] void fail(const char* action, const std::filesystem::path& path) {
  const int code = errno;
  throw std::system_error(code, std::generic_category(), std::string("cannot ") + action + " " + path.string());
}

} // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) {
    const std::string cause = std::generic_category().message(errno);
    throw InputError("cannot open " + path_.string() + ": " + cause + ".");
  }
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    throw InputError(path_.string() + (S_ISDIR(status.st_mode) ? " is a folder: name a file in it."
                                                               : " is not a regular file: copy it to one."));
  }
}

InputFile::~InputFile() {
  ::close(descriptor_);
}

std::int64_t InputFile::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) {
    fail("read", path_);
  }
  return status.st_size;
}

void InputFile::refuse_shrunk() const {
  throw InputError(path_.string() + " was truncated while in use. Restore it and start again.");
}

void InputFile::read(std::int64_t offset, std::int64_t bytes, void* into) const {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = ::pread(descriptor_, static_cast<char*>(into) + done, bytes - done, offset + done);
    if (count > 0) {
      done += count;
    } else if (count == 0) {
      refuse_shrunk();
    } else if (errno != EINTR) {
      fail("read", path_);
    }
  }
}

std::string InputFile::read(std::int64_t offset, std::int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, bytes, text.data());
  return text;
}

std::shared_ptr<void> InputFile::map(std::int64_t offset, std::int64_t bytes) const {
  // A page past the end of the file would raise SIGBUS when touched.
  if (offset + bytes > size()) {
    refuse_shrunk();
  }
  const std::int64_t lead = offset % ::sysconf(_SC_PAGESIZE);
  const std::int64_t length = lead + bytes;
  void* pages = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptor_, offset - lead);
  if (pages == MAP_FAILED) {
    fail("map", path_);
  }
  return {static_cast<char*>(pages) + lead, [pages, length](void*) { ::munmap(pages, length); }};
}

OutputFile::OutputFile(std::filesystem::path path)
    : path_(std::move(path)),
      temporary_(path_.string() + ".partial"),
      descriptor_(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) {
    fail("write", path_);
  }
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) {
    ::close(descriptor_);
  }
  if (!temporary_.empty()) {
    ::unlink(temporary_.c_str());
  }
}

void OutputFile::write(std::int64_t offset, std::int64_t bytes, const void* from) {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = ::pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
    if (count >= 0) {
      done += count;
    } else if (errno != EINTR) {
      fail("write", path_);
    }
  }
}

void OutputFile::close() {
  // EINVAL: a file system that has nothing to flush, as some mounted buckets say.
  if ((::fdatasync(descriptor_) != 0 && errno != EINVAL) || ::close(std::exchange(descriptor_, -1)) != 0) {
    fail("write", path_);
  }
}

void OutputFile::publish() {
  std::filesystem::rename(temporary_, path_);
  temporary_.clear();
}

} // namespace dt
