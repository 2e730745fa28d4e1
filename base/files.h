#pragma once

#include <cstdint>
#include <ctime>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace dt {

/// A file open for reading. It gives the bytes that it held when it was opened, or throws InputError naming the file.
///
/// Its name may meanwhile be moved, removed or given to another file. Only a write to the file itself is an error.
class InputFile {
 public:
  /// Throws InputError unless `path` is a regular file that may be read.
  explicit InputFile(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return descriptor_.number(); }
  [[nodiscard]] std::int64_t size() const { return size_; }

  void read(std::int64_t offset, std::int64_t bytes, void* into) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t bytes) const;
  /// Reads the start of the file, or all of a file that is shorter than `most_bytes`.
  [[nodiscard]] std::string head(std::int64_t most_bytes) const;
  /// The range stays mapped while a copy of the result lives, and writes to it never reach the file. Set `sparse` if
  /// only a few places will be looked at, so that the system does not read ahead.
  [[nodiscard]] std::shared_ptr<void> map(std::int64_t offset, std::int64_t bytes, bool sparse = false) const;

  /// Throws InputError if the file was written to since it was opened. A mapping shows such writes, so call this after
  /// copying from one: a write moves the file's time before it changes a byte, so a copy that passes is sound.
  void check_unchanged() const;

 private:
  void check_range(std::int64_t offset, std::int64_t bytes) const;

  std::filesystem::path path_;
  Descriptor descriptor_;
  std::int64_t size_ = 0;
  std::timespec modified_{};
};

/// A file that is written under a temporary name, and removed unless it is published.
class OutputFile {
 public:
  /// The default temporary name is fixed, so that a new attempt writes over what a killed one left.
  explicit OutputFile(std::filesystem::path path, std::filesystem::path temporary = {});
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::int64_t offset, std::int64_t bytes, const void* from);
  /// Returns once the disk holds what was written. Without this call, a power cut may lose a published file.
  void close();
  /// Gives the file its name, in place of any file that has it.
  void publish();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor descriptor_;
};

/// Throws InputError, naming the file and the cause.
[[nodiscard]] std::string read_file(const std::filesystem::path& path);

/// A name beside `path` to write it under until it is complete. It is hidden, so that no listing takes it for data.
[[nodiscard]] std::filesystem::path partial_name(const std::filesystem::path& path);

/// Creates the folder if need be. The file has its name only once it is complete, so writers may race.
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// Creates the folder that `flag` names. Throws InputError if files cannot be made in it.
void make_writable_folder(const std::filesystem::path& folder, std::string_view flag);

/// These return false for a path that cannot be examined, where the standard's functions throw.
[[nodiscard]] bool is_file(const std::filesystem::path& path);
[[nodiscard]] bool is_folder(const std::filesystem::path& path);

/// Whether a file that starts so is the few lines that a clone without Git LFS holds in place of a large file.
[[nodiscard]] constexpr bool is_git_lfs_pointer(std::string_view start) {
  return start.starts_with("version https://git-lfs");
}

} // namespace dt
