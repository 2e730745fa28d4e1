#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace dt {

/// A tensor that is described now and read when it is needed.
struct StoredTensor {
  std::vector<std::int64_t> shape;
  at::ScalarType dtype = at::kFloat;
  /// Gives a contiguous CPU tensor of this shape and type. It may map a file: do not write to it.
  std::function<at::Tensor()> read;
  /// Messages name this as the place that the tensor comes from.
  std::string origin;

  [[nodiscard]] static StoredTensor of(const at::Tensor& tensor);

  /// Selects `count` entries of the first dimension, from `first`. It reads nothing yet, and later only those.
  [[nodiscard]] StoredTensor rows(std::int64_t first, std::int64_t count) const;
  /// Gives the same elements another shape. It reads nothing yet.
  [[nodiscard]] StoredTensor reshaped(const std::vector<std::int64_t>& sizes) const;
};

struct SaveOptions {
  std::map<std::string, std::string> metadata = {{"format", "pt"}};
  /// Past this many bytes the result is cut into numbered files with an index, as the Hugging Face libraries do.
  std::int64_t max_shard_size = 10'000'000'000;
};

/// Named tensors, read one at a time, so that a model is never in memory twice. Copies are cheap.
class Weights {
 public:
  Weights() = default;

  /// Reads the headers of `path`, a `.safetensors` file; where there is none, those of the shards that
  /// `<path>.index.json` lists. `path` may also name an index itself. Throws InputError for a file that is missing,
  /// truncated or something else.
  [[nodiscard]] static Weights open(const std::filesystem::path& path);

  /// Writes what `open(path)` reads, tensor by tensor in the order of `names()`. A file has its name only once it is
  /// complete.
  void save(const std::filesystem::path& path, const SaveOptions& options = {}) const;

  /// Returns what the header of the opened file says beside its tensors. Shards have none.
  [[nodiscard]] const std::map<std::string, std::string>& metadata() const { return metadata_; }
  /// The names are in the order in which they were added.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] bool contains(const std::string& name) const { return tensors_.contains(name); }
  /// Throws InputError, naming the file, if there is no such tensor.
  [[nodiscard]] const StoredTensor& at(const std::string& name) const;
  /// Adds a tensor, or replaces the one of that name.
  void set(const std::string& name, StoredTensor tensor);

 private:
  std::vector<std::string> names_;
  std::map<std::string, StoredTensor> tensors_;
  std::map<std::string, std::string> metadata_;
  std::string origin_; // It names the file that was opened, if any.
};

} // namespace dt
