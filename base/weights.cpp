#include <dt/errors.h>
#include <dt/weights.h>

#include <c10/util/accumulate.h>
#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <set>

#include "base/files.h"
#include "base/safetensors.h"

namespace dt {
namespace {

namespace fs = std::filesystem;
using safetensors::NamedTensor;

constexpr std::string_view kIndexSuffix = ".index.json";

fs::path index_path(const fs::path& path) {
  return fs::path(path) += kIndexSuffix;
}

std::string shard_name(const fs::path& path, std::size_t number, std::size_t count) {
  return fmt::format("{}-{:05}-of-{:05}{}", path.stem().string(), number, count, path.extension().string());
}

bool is_shard_of(const fs::path& path, const std::string& name) {
  const std::string pattern = shard_name(path, 0, 0);
  std::string masked = name;
  if (masked.size() == pattern.size()) {
    std::replace_if(
        masked.begin() + std::ssize(path.stem().native()), masked.end() - std::ssize(path.extension().native()),
        [](char letter) { return letter >= '0' && letter <= '9'; }, '0');
  }
  return masked == pattern;
}

/// A path that cannot be looked at counts as present, so that opening it reports the cause.
bool is_absent(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type() == fs::file_type::not_found;
}

[[noreturn]] void refuse_missing(const fs::path& path) {
  for (const char* extension : {".bin", ".bin.index.json"}) {
    if (const fs::path pickle = fs::path(path).replace_extension(extension); !is_absent(pickle)) {
      throw InputError(
          fmt::format("{} is missing, and dt does not read {}. Download the model's safetensors files, or "
                      "save it with safe_serialization=True.",
                      path.string(), pickle.filename().string()));
    }
  }
  throw InputError(
      fmt::format("{} is missing, and so is {}, which would list its shards. Check the path, and that the "
                  "download finished.",
                  path.string(), index_path(path).filename().string()));
}

void open_shard(const fs::path& index, const std::string& shard, std::set<std::string>& names,
                std::vector<NamedTensor>& tensors) {
  const fs::path file = index.parent_path() / shard;
  if (is_absent(file)) {
    throw InputError(fmt::format("the shard {} is missing: {} lists it. Download or copy it.", file.string(),
                                 index.filename().string()));
  }
  for (NamedTensor& tensor : safetensors::open(file)) {
    if (names.erase(tensor.first) > 0) {
      tensors.push_back(std::move(tensor));
    }
  }
  if (!names.empty()) {
    throw InputError(fmt::format("{} lacks \"{}\", which {} places there. Download or copy both again.", file.string(),
                                 *names.begin(), index.filename().string()));
  }
}

/// The error has a line for each bad shard.
std::vector<NamedTensor> open_shards(const fs::path& index) {
  std::map<std::string, std::set<std::string>> names_by_shard;
  for (const auto& [name, shard] : safetensors::open_index(index)) {
    names_by_shard[shard].insert(name);
  }
  std::vector<NamedTensor> tensors;
  std::string problems;
  for (auto& [shard, names] : names_by_shard) {
    try {
      open_shard(index, shard, names, tensors);
    } catch (const InputError& error) {
      problems.append(problems.empty() ? "" : "\n").append(error.what());
    }
  }
  if (!problems.empty()) {
    throw InputError(problems);
  }
  return tensors;
}

/// Removes the files of an earlier save to `path` that the latest one did not replace.
void remove_stale_shards(const fs::path& path, const std::set<std::string>& current) {
  std::vector<fs::path> stale;
  for (const auto& entry : fs::directory_iterator(fs::absolute(path).parent_path())) {
    const std::string name = entry.path().filename();
    if (is_shard_of(path, name) && !current.contains(name)) {
      stale.push_back(entry.path());
    }
  }
  for (const fs::path& file : stale) {
    fs::remove(file);
  }
}

} // namespace

StoredTensor StoredTensor::of(const at::Tensor& tensor) {
  return {tensor.sizes().vec(), tensor.scalar_type(),
          [tensor] { return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous(); }, "memory"};
}

StoredTensor StoredTensor::rows(std::int64_t first, std::int64_t count) const {
  TORCH_CHECK(!shape.empty() && first >= 0 && count >= 0 && count <= shape[0] - first, "a tensor of shape ",
              at::IntArrayRef(shape), " in ", origin, " has no ", count, " rows from row ", first);
  StoredTensor part = *this;
  part.shape[0] = count;
  if (const FileRange* whole = file_range_of(*this)) {
    const std::int64_t skipped = first == 0 ? 0 : whole->bytes() / shape[0] * first;
    part.read = FileRange{whole->file, whole->offset + skipped, part.shape, dtype};
  } else {
    part.read = [all = read, first, count] { return all().narrow(0, first, count); };
  }
  return part;
}

StoredTensor StoredTensor::reshaped(const std::vector<std::int64_t>& sizes) const {
  TORCH_CHECK(c10::multiply_integers(sizes) == c10::multiply_integers(shape), "a tensor of shape ",
              at::IntArrayRef(shape), " in ", origin, " cannot take the shape ", at::IntArrayRef(sizes));
  StoredTensor result = *this;
  result.shape = sizes;
  if (const FileRange* whole = file_range_of(*this)) {
    result.read = FileRange{whole->file, whole->offset, sizes, dtype};
  } else {
    result.read = [all = read, sizes] { return all().view(sizes); };
  }
  return result;
}

Weights Weights::open(const fs::path& path) {
  const bool names_index = path.extension() == ".json";
  const bool sharded = names_index || is_absent(path);
  const fs::path file = sharded && !names_index ? index_path(path) : path;
  if (is_absent(file)) {
    refuse_missing(path);
  }
  Weights weights;
  weights.origin_ = file.string();
  for (auto& [name, tensor] : sharded ? open_shards(file) : safetensors::open(file, &weights.metadata_)) {
    weights.set(name, std::move(tensor));
  }
  return weights;
}

void Weights::save(const fs::path& path, const SaveOptions& options) const {
  std::vector<std::vector<NamedTensor>> shards(1);
  std::int64_t shard_bytes = 0;
  std::int64_t total_bytes = 0;
  for (const std::string& name : names_) {
    const std::int64_t bytes = safetensors::bytes_of(at(name));
    if (!shards.back().empty() && shard_bytes + bytes > options.max_shard_size) {
      shards.emplace_back();
      shard_bytes = 0;
    }
    shards.back().emplace_back(name, at(name));
    shard_bytes += bytes;
    total_bytes += bytes;
  }
  const bool sharded = shards.size() > 1;

  // An earlier save stays whole until every byte of this one is on the disk.
  fs::create_directories(fs::absolute(path).parent_path());
  std::list<OutputFile> files;
  std::set<std::string> file_names;
  safetensors::Index index;
  for (const auto& shard : shards) {
    const std::string name = sharded ? shard_name(path, files.size() + 1, shards.size()) : path.filename().string();
    safetensors::write(files.emplace_back(path.parent_path() / name), shard, options.metadata);
    files.back().close();
    file_names.insert(name);
    for (const NamedTensor& tensor : shard) {
      index.emplace(tensor.first, name);
    }
  }
  if (sharded) {
    safetensors::write_index(files.emplace_back(index_path(path)), index, total_bytes);
    files.back().close();
  }

  // The old index goes first and the new one comes last, so that no index ever lists the shards of two saves.
  fs::remove(index_path(path));
  for (OutputFile& file : files) {
    file.publish();
  }
  if (sharded) {
    fs::remove(path);
  }
  remove_stale_shards(path, file_names);
}

const StoredTensor& Weights::at(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw InputError(fmt::format("there is no tensor \"{}\" in {}. Check that these are the weights of this model.",
                                 name, origin_.empty() ? "the weights given" : origin_));
  }
  return found->second;
}

void Weights::set(const std::string& name, StoredTensor tensor) {
  if (tensors_.insert_or_assign(name, std::move(tensor)).second) {
    names_.push_back(name);
  }
}

} // namespace dt
