#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace dt {

/// Throws InputError, naming the file and the cause.
[[nodiscard]] std::string read_file(const std::filesystem::path& path);

/// A file open for reading, or a range of one. Its calls throw as read_file does.
class FilePart {
 public:
  explicit FilePart(const std::filesystem::path& path, std::uint64_t offset = 0,
                    std::optional<std::uint64_t> size = std::nullopt);
  ~FilePart();
  FilePart(const FilePart&) = delete;
  FilePart& operator=(const FilePart&) = delete;

  [[nodiscard]] std::uint64_t size() const { return size_; }
  /// From its start.
  [[nodiscard]] std::string read(std::uint64_t most_bytes) const;
  /// All of it, though only what is looked at is read. Valid while this object lives.
  [[nodiscard]] std::string_view view();

 private:
  std::filesystem::path path_;
  std::uint64_t offset_ = 0;
  std::uint64_t size_ = 0;
  int descriptor_ = -1;
  void* mapping_ = nullptr;
  std::string copy_;
};

/// A name beside `path` to write it under until it is complete. It is hidden, so that no listing takes it for data.
[[nodiscard]] std::filesystem::path partial_name(const std::filesystem::path& path);

/// Creates the folder if need be. The file has its name only once it is complete, so writers may race.
void write_file(const std::filesystem::path& path, std::string_view bytes);

/// Creates the folder that `flag` names. Throws InputError if files cannot be made in it.
void make_writable_folder(const std::filesystem::path& folder, std::string_view flag);

/// False too for a path that cannot be examined, where the standard's functions throw.
[[nodiscard]] bool is_file(const std::filesystem::path& path);
[[nodiscard]] bool is_folder(const std::filesystem::path& path);

} // namespace dt
