#include "examples/data/cache.h"

#include <ATen/ops/from_blob.h>

#include <stdexcept>
#include <utility>

#include "base/files.h"
#include "dt/errors.h"
#include "dt/weights.h"

namespace dt::examples {
namespace {

const std::string kChecksum = "checksum";

/// The tensors must be contiguous, and on the CPU.
Digest checksum_of(const Tensors& tensors) {
  std::string parts;
  for (const auto& [name, tensor] : tensors) {
    parts += name + digest_of({static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()});
  }
  return digest_of(parts);
}

} // namespace

Cache::Cache(const std::filesystem::path& root, std::string_view kind, std::string_view recipe)
    : folder_(root / kCacheVersion / (std::string(kind) + '-' + digest_of(recipe))) {}

bool Cache::contains(const Digest& input) const {
  try {
    return is_file(path_of(input)) && Weights::open(path_of(input)).contains(kChecksum);
  } catch (const InputError&) {
    return false;
  }
}

Tensors Cache::read(const Digest& input) const {
  const Weights stored = Weights::open(path_of(input));
  Tensors tensors;
  for (const std::string& name : stored.names()) {
    tensors[name] = stored.at(name).read();
  }
  const at::Tensor checksum = std::exchange(tensors[kChecksum], {});
  tensors.erase(kChecksum);
  if (!checksum.defined() ||
      checksum_of(tensors) !=
          std::string_view(static_cast<const char*>(checksum.const_data_ptr()), checksum.nbytes())) {
    std::error_code ignored;
    std::filesystem::remove(path_of(input), ignored);
    throw std::runtime_error(path_of(input).string() +
                             " is damaged, and has been removed from the cache. Start again, or resume: it is then "
                             "made anew.");
  }
  return tensors;
}

void Cache::write(const Digest& input, Tensors tensors) const {
  Weights stored;
  for (auto& [name, tensor] : tensors) {
    tensor = tensor.contiguous();
    stored.set(name, StoredTensor::of(tensor));
  }
  Digest checksum = checksum_of(tensors);
  stored.set(kChecksum, StoredTensor::of(at::from_blob(checksum.data(), {std::ssize(checksum)}, at::kByte)));
  const auto path = path_of(input);
  std::filesystem::create_directories(path.parent_path());
  // It gets a name of its own at first, since another process may be writing the same entry.
  const auto own = partial_name(path);
  stored.save(own);
  std::filesystem::rename(own, path);
}

std::filesystem::path Cache::path_of(const Digest& input) const {
  // Subfolders keep a million entries from slowing a file system down.
  return folder_ / input.substr(0, 2) / (input + ".safetensors");
}

} // namespace dt::examples
