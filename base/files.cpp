#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>

#include "base/text.h"
#include "dt/errors.h"

namespace dt {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* action, const fs::path& path) {
  const int code = errno;
  throw std::system_error(code, std::generic_category(), std::string("cannot ") + action + " " + path.string());
}

} // namespace

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!descriptor_.is_open() || ::fstat(descriptor(), &status) != 0) {
    const std::string cause = std::generic_category().message(errno);
    throw InputError("cannot read " + printable(path_.string()) + ": " + cause + ".");
  }
  if (!S_ISREG(status.st_mode)) {
    throw InputError(printable(path_.string()) + (S_ISDIR(status.st_mode) ? " is a folder: name a file in it."
                                                                          : " is not a regular file: copy it to one."));
  }
  size_ = status.st_size;
  modified_ = status.st_mtim;
}

// The time of the last change of status would not do: renaming or removing the file moves that too.
void InputFile::check_unchanged() const {
  struct stat status{};
  if (::fstat(descriptor(), &status) != 0) {
    fail("read", path_);
  }
  if (status.st_size != size_ || status.st_mtim.tv_sec != modified_.tv_sec ||
      status.st_mtim.tv_nsec != modified_.tv_nsec) {
    throw InputError(printable(path_.string()) + (status.st_size < size_ ? " was truncated" : " was changed") +
                     " while in use. Restore it, leave it alone during the run, and start again.");
  }
}

void InputFile::check_range(std::int64_t offset, std::int64_t bytes) const {
  if (offset < 0 || bytes < 0 || bytes > size_ - offset) {
    throw InputError(printable(path_.string()) + " has been cut short. Remove it or fetch it anew, and start again.");
  }
}

void InputFile::read(std::int64_t offset, std::int64_t bytes, void* into) const {
  check_range(offset, bytes);
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(::pread(descriptor(), static_cast<char*>(into) + done, bytes - done, offset + done));
    if (count <= 0) {
      errno = count == 0 ? EIO : errno;
      check_unchanged();
      fail("read", path_);
    }
    done += count;
  }
  check_unchanged();
}

std::string InputFile::read(std::int64_t offset, std::int64_t bytes) const {
  check_range(offset, bytes);
  std::string text(bytes, '\0');
  read(offset, bytes, text.data());
  return text;
}

std::string InputFile::head(std::int64_t most_bytes) const {
  return read(0, std::min(size_, most_bytes));
}

std::shared_ptr<void> InputFile::map(std::int64_t offset, std::int64_t bytes, bool sparse) const {
  // A page past the end of the file would raise SIGBUS when touched.
  check_range(offset, bytes);
  check_unchanged();
  const std::int64_t lead = offset % ::sysconf(_SC_PAGESIZE);
  const std::int64_t length = lead + bytes;
  void* pages = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptor(), offset - lead);
  if (pages == MAP_FAILED && errno == ENOMEM) {
    fail("map", path_);
  }
  if (pages == MAP_FAILED) { // Some file systems map nothing, and none maps an empty range.
    const auto copy = std::make_shared<std::string>(read(offset, bytes));
    return {copy, copy->data()};
  }
  if (sparse) {
    ::madvise(pages, length, MADV_RANDOM);
  }
  return {static_cast<char*>(pages) + lead, [pages, length](void*) { ::munmap(pages, length); }};
}

OutputFile::OutputFile(fs::path path, fs::path temporary)
    : path_(std::move(path)),
      temporary_(temporary.empty() ? fs::path(path_) += ".partial" : std::move(temporary)),
      descriptor_(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (!descriptor_.is_open()) {
    fail("write", path_);
  }
}

OutputFile::~OutputFile() {
  descriptor_ = Descriptor(); // NFS keeps a file that is removed while it is open, under another name.
  if (!temporary_.empty()) {
    ::unlink(temporary_.c_str());
  }
}

void OutputFile::write(std::int64_t offset, std::int64_t bytes, const void* from) {
  for (std::int64_t done = 0; done < bytes;) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        ::pwrite(descriptor_.number(), static_cast<const char*>(from) + done, bytes - done, offset + done));
    if (count < 0) {
      fail("write", path_);
    }
    done += count;
  }
}

void OutputFile::close() {
  // A file system that has nothing to flush answers EINVAL, as some mounted buckets do.
  if ((::fdatasync(descriptor_.number()) != 0 && errno != EINVAL) || ::close(descriptor_.release()) != 0) {
    fail("write", path_);
  }
}

void OutputFile::publish() {
  if (descriptor_.is_open() && ::close(descriptor_.release()) != 0) {
    fail("write", path_);
  }
  fs::rename(temporary_, path_);
  temporary_.clear();
}

std::string read_file(const fs::path& path) {
  const InputFile file(path);
  return file.read(0, file.size());
}

fs::path partial_name(const fs::path& path) {
  std::random_device random;
  return path.parent_path() / (".partial-" + std::to_string(random()) + std::to_string(random()));
}

void write_file(const fs::path& path, std::string_view bytes) {
  fs::create_directories(fs::absolute(path).parent_path());
  OutputFile file(path, partial_name(path));
  file.write(0, std::ssize(bytes), bytes.data());
  file.publish();
}

void make_writable_folder(const fs::path& folder, std::string_view flag) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK | X_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  if (error) {
    throw InputError("cannot write to the folder \"" + folder.string() + "\": " + error.message() +
                     ". Choose another " + std::string(flag) + ".");
  }
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

} // namespace dt
