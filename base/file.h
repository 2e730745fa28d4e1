#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

namespace dt {

/// A file open for reading. It keeps giving what it was opened on after its name has gone to another file.
class InputFile {
 public:
  /// Throws InputError unless `path` is a regular file that may be read.
  explicit InputFile(std::filesystem::path path);
  ~InputFile();
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] std::int64_t size() const;

  void read(std::int64_t offset, std::int64_t bytes, void* into) const;
  [[nodiscard]] std::string read(std::int64_t offset, std::int64_t bytes) const;
  /// The range stays mapped while a copy of the result lives. Writes to it never reach the file.
  [[nodiscard]] std::shared_ptr<void> map(std::int64_t offset, std::int64_t bytes) const;

 private:
  [[noreturn]] void refuse_shrunk() const;

  std::filesystem::path path_;
  int descriptor_;
};

/// A file that is written under a temporary name, and removed unless it is published.
class OutputFile {
 public:
  explicit OutputFile(std::filesystem::path path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::int64_t offset, std::int64_t bytes, const void* from);
  /// Returns once the disk holds what was written.
  void close();
  /// Gives the closed file its name, in place of any file that has it.
  void publish();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_;
};

} // namespace dt
