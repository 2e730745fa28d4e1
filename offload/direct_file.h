#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace dt::offload {

/// An open file whose bytes bypass the page cache, so that they neither take memory nor push other files out. Where
/// the file system refuses that, they go through the cache. Thread-safe; failures are std::system_error.
class DirectFile {
 public:
  /// Takes over `descriptor`, and changes its flags. `name` is for messages.
  DirectFile(int descriptor, std::string name);
  /// Opens again, to read, the file that `descriptor` has open, even if its name has gone since.
  [[nodiscard]] static DirectFile reopen(int descriptor, std::string name);
  ~DirectFile();
  DirectFile(const DirectFile&) = delete;
  DirectFile& operator=(const DirectFile&) = delete;

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Reads the blocks that hold a range into `blocks`, which is aligned. Returns where the range starts among them, or
  /// null if the file ends before it does.
  [[nodiscard]] std::byte* read(std::int64_t offset, std::int64_t bytes, std::byte* blocks) const;
  /// Writes the blocks that hold a range, as read() lays them out.
  void write(std::int64_t offset, std::int64_t bytes, const std::byte* blocks) const;

 private:
  DirectFile(int descriptor, std::string name, bool direct);
  /// After a failed call: returns if it is worth repeating.
  void recover(const char* action, bool& buffered) const;

  int descriptor_;
  std::string name_;
};

} // namespace dt::offload
