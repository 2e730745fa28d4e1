#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "base/descriptor.h"

namespace dt::offload {

/// An open file whose bytes bypass the page cache, so that they neither take memory nor push other files out. Where
/// the file system refuses that, they go through the cache. Any thread may call it. A failure is a std::system_error.
class DirectFile {
 public:
  /// Takes over `descriptor`, and changes its flags. `name` is for messages.
  DirectFile(int descriptor, std::string name);
  /// Opens again, to read, the file that `descriptor` has open, even if its name has gone since.
  [[nodiscard]] static DirectFile reopen(int descriptor, std::string name);

  [[nodiscard]] int descriptor() const { return descriptor_.number(); }
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Reads the blocks that hold a range into `blocks`, which is aligned. Returns where the range starts among them, or
  /// null if the file ends before it does.
  [[nodiscard]] std::byte* read(std::int64_t offset, std::int64_t bytes, std::byte* blocks) const;
  /// Writes the blocks that hold a range, as read() lays them out.
  void write(std::int64_t offset, std::int64_t bytes, const std::byte* blocks) const;

 private:
  DirectFile(int descriptor, std::string name, bool direct);
  /// Call it after a transfer has failed. It returns if that is worth repeating, and throws otherwise.
  void recover(const char* action, bool& buffered) const;

  Descriptor descriptor_;
  std::string name_;
};

} // namespace dt::offload
