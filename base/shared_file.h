#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/descriptor.h"

namespace dt {

/// Anonymous memory that the processes of one machine can all map. It is a memfd, since containers often have a tiny
/// /dev/shm, and it is freed with its last mapping however the processes end.
class SharedFile {
 public:
  [[nodiscard]] static std::optional<SharedFile> create(std::int64_t bytes);
  /// Opens what another process created and still holds. Fails where /proc does not show that process.
  [[nodiscard]] static std::optional<SharedFile> open(const std::string& address);

  [[nodiscard]] std::string address() const;
  [[nodiscard]] int descriptor() const { return descriptor_.number(); }

 private:
  explicit SharedFile(int descriptor) : descriptor_(descriptor) {}

  Descriptor descriptor_;
};

} // namespace dt
