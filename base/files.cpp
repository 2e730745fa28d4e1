#include "base/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <random>
#include <system_error>

#include "base/text.h"
#include "dt/errors.h"

namespace dt {

namespace fs = std::filesystem;

namespace {

std::string unreadable(const fs::path& path, std::error_code cause) {
  return "cannot read " + printable(path.string()) + ": " + cause.message() + ".";
}

} // namespace

std::string read_file(const fs::path& path) {
  std::error_code error;
  const auto size = fs::file_size(path, error);
  if (!error) {
    std::string bytes(size, '\0');
    errno = EIO;
    if (std::ifstream(path, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size))) {
      return bytes;
    }
    error.assign(errno, std::generic_category());
  }
  throw InputError(unreadable(path, error));
}

FilePart::FilePart(const fs::path& path, std::uint64_t offset, std::optional<std::uint64_t> size) {
  std::error_code error;
  const std::uint64_t whole = fs::file_size(path, error);
  if (error) {
    throw InputError(unreadable(path, error));
  }
  if (offset > whole || size.value_or(0) > whole - offset) {
    throw InputError(printable(path.string()) + " has been cut short. Remove it, and start again.");
  }
  offset_ = offset;
  size_ = size.value_or(whole - offset);
  path_ = path;
  descriptor_ = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) {
    throw InputError(unreadable(path, {errno, std::generic_category()}));
  }
}

FilePart::~FilePart() {
  if (mapping_ != nullptr) {
    munmap(mapping_, offset_ + size_);
  }
  close(descriptor_);
}

std::string FilePart::read(std::uint64_t most_bytes) const {
  std::string bytes(std::min(size_, most_bytes), '\0');
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t got = pread(descriptor_, &bytes[done], bytes.size() - done, static_cast<off_t>(offset_ + done));
    if (got == 0 || (got < 0 && errno != EINTR)) {
      throw InputError(unreadable(path_, {got == 0 ? EIO : errno, std::generic_category()}));
    }
    done += std::max<ssize_t>(got, 0);
  }
  return bytes;
}

std::string_view FilePart::view() {
  if (mapping_ == nullptr && size_ > 0) {
    void* mapped = mmap(nullptr, offset_ + size_, PROT_READ, MAP_PRIVATE, descriptor_, 0);
    if (mapped == MAP_FAILED) { // Some file systems map nothing.
      return copy_ = read(size_);
    }
    madvise(mapping_ = mapped, offset_ + size_, MADV_RANDOM);
  }
  return size_ == 0 ? std::string_view() : std::string_view(static_cast<const char*>(mapping_) + offset_, size_);
}

fs::path partial_name(const fs::path& path) {
  std::random_device random;
  return path.parent_path() / (".partial-" + std::to_string(random()) + std::to_string(random()));
}

void write_file(const fs::path& path, std::string_view bytes) {
  fs::create_directories(fs::absolute(path).parent_path());
  const fs::path partial = partial_name(path);
  std::ofstream file(partial, std::ios::binary);
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  file.close();
  if (!file) {
    const std::error_code cause(errno, std::generic_category());
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw std::system_error(cause, "cannot write " + path.string());
  }
  fs::rename(partial, path);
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
