#pragma once

#include <filesystem>
#include <string_view>

#include "examples/data/digest.h"
#include "examples/support/tensors.h"

namespace dt::examples {

/// Holds what one encoder made of each input, on disk, by the input's digest. Any number of threads and processes may
/// use a folder at once.
class Cache {
 public:
  /// `recipe` states all else that an entry depends on: the models' digests and the settings.
  Cache(const std::filesystem::path& root, std::string_view kind, std::string_view recipe);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// An entry that is cut short counts as absent, so that it is made again.
  [[nodiscard]] bool contains(const Digest& input) const;
  /// Checks the values. An entry that has changed on the disk is removed, and reported by an exception.
  [[nodiscard]] Tensors read(const Digest& input) const;
  void write(const Digest& input, Tensors tensors) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(const Digest& input) const;

  std::filesystem::path folder_;
};

} // namespace dt::examples
