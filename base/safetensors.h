#pragma once

// The safetensors format: the length of a JSON header in 8 little-endian bytes, the header, and then the tensors, with
// no gap between them. A sharded model has an index, which names the file of each tensor.

#include <dt/weights.h>

#include <memory>
#include <span>
#include <utility>

namespace dt {

class InputFile;
class OutputFile;

/// StoredTensor::read holds one of these when the tensor is exactly a run of a file's bytes.
struct FileRange {
  std::shared_ptr<const InputFile> file;
  /// The offset counts from the start of the file, and need not be aligned to anything.
  std::int64_t offset = 0;
  std::vector<std::int64_t> shape;
  at::ScalarType dtype = at::kFloat;

  [[nodiscard]] std::int64_t bytes() const;
  at::Tensor operator()() const;
};

/// Returns null unless reading `tensor` gives a file's bytes unchanged. The result lives as long as `tensor.read` does.
[[nodiscard]] const FileRange* file_range_of(const StoredTensor& tensor);

namespace safetensors {

using NamedTensor = std::pair<std::string, StoredTensor>;
/// An index maps the name of each tensor to the name of its file.
using Index = std::map<std::string, std::string>;

/// Returns the tensors in the order in which the file holds them. Throws InputError.
[[nodiscard]] std::vector<NamedTensor> open(const std::filesystem::path& path,
                                            std::map<std::string, std::string>* metadata = nullptr);
[[nodiscard]] Index open_index(const std::filesystem::path& path);

/// Reads the tensors one at a time, in the order given.
void write(OutputFile& file, std::span<const NamedTensor> tensors, const std::map<std::string, std::string>& metadata);
void write_index(OutputFile& file, const Index& index, std::int64_t total_bytes);

[[nodiscard]] std::int64_t bytes_of(const StoredTensor& tensor);

} // namespace safetensors
} // namespace dt
