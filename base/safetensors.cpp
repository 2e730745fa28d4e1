#include "base/safetensors.h"

#include <dt/errors.h>

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <bit>

#include "base/files.h"
#include "base/json.h"
#include "base/text.h"

namespace dt {

std::int64_t FileRange::bytes() const {
  return c10::multiply_integers(shape) * static_cast<std::int64_t>(c10::elementSize(dtype));
}

at::Tensor FileRange::operator()() const {
  const auto options = at::TensorOptions(dtype).device(at::kCPU);
  // The format allows an element at any address; kernels do not.
  if (bytes() == 0 || offset % static_cast<std::int64_t>(c10::elementSize(dtype)) != 0) {
    at::Tensor copy = at::empty(shape, options);
    file->read(offset, bytes(), copy.data_ptr());
    return copy;
  }
  const std::shared_ptr<void> mapping = file->map(offset, bytes());
  return at::from_blob(mapping.get(), shape, [mapping](void*) {}, options);
}

const FileRange* file_range_of(const StoredTensor& tensor) {
  const auto* range = tensor.read.target<FileRange>();
  return range != nullptr && range->shape == tensor.shape && range->dtype == tensor.dtype ? range : nullptr;
}

} // namespace dt

namespace dt::safetensors {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little, "Tensors are read and written in the machine's byte order.");

constexpr std::int64_t kLengthBytes = 8;
/// The format's own limit for a header, applied to an index too.
constexpr std::int64_t kMaxJsonBytes = 100'000'000;
constexpr std::size_t kMaxDimensions = 64;
constexpr const char* kMetadataKey = "__metadata__";

struct TypeName {
  std::string_view name;
  at::ScalarType dtype;
};

constexpr auto kTypeNames = std::to_array<TypeName>({
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"C64", at::kComplexFloat},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
});

/// A tensor of the header, with its bytes counted from the header's end.
struct Entry {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::vector<std::int64_t> shape;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

std::int64_t width_of(at::ScalarType dtype) {
  return static_cast<std::int64_t>(c10::elementSize(dtype));
}

[[noreturn]] void refuse_damaged(const InputFile& file, std::string_view cause) {
  throw InputError(fmt::format("{} is damaged: {}. Download or copy it again.", file.path().string(), cause));
}

[[noreturn]] void refuse_truncated(const InputFile& file, std::uint64_t needed) {
  throw InputError(fmt::format("{} is truncated: it has {} bytes and needs at least {}. Download or copy it again.",
                               file.path().string(), file.size(), needed));
}

/// Names what a failed download or a mix-up tends to leave in a model's place.
void refuse_lookalikes(const InputFile& file) {
  const std::string start = file.head(64);
  // A header's length can begin like any of these, but it ends in zeros and is followed by a brace.
  if (start.size() > kLengthBytes && start[kLengthBytes - 1] == '\0' && start[kLengthBytes] == '{') {
    return;
  }
  constexpr auto kLookalikes = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository"},
      {"PK\x03\x04", "a PyTorch checkpoint, not a safetensors file. Save the model with safe_serialization=True"},
      {"GGUF", "a GGUF file, not a safetensors file. Download the model in diffusers' format"},
      {"<", "a web page, not a model's file. Download it again, logged in if the model is gated"},
  });
  for (const auto& [signature, meaning] : kLookalikes) {
    if (start.starts_with(signature)) {
      throw InputError(fmt::format("{} is {}.", file.path().string(), meaning));
    }
  }
}

Json parse_object(const InputFile& file, std::int64_t offset, std::int64_t bytes, std::string_view what) {
  Json parsed;
  try {
    parsed = parse_json(file.read(offset, bytes));
  } catch (const Json::exception& error) {
    refuse_damaged(file, fmt::format("its {} is not a JSON object ({})", what,
                                     printable(std::string(error.what()).substr(0, 200))));
  }
  if (!parsed.is_object()) {
    refuse_damaged(file, fmt::format("its {} is not a JSON object", what));
  }
  return parsed;
}

std::vector<std::int64_t> parse_sizes(const InputFile& file, const std::string& name, const Json& tensor,
                                      const char* key) {
  const auto list = tensor.find(key);
  const auto is_size = [](const Json& item) {
    return item.is_number_unsigned() && std::in_range<std::int64_t>(item.get<std::uint64_t>());
  };
  if (list == tensor.end() || !list->is_array() || list->size() > kMaxDimensions ||
      !std::all_of(list->begin(), list->end(), is_size)) {
    refuse_damaged(file, fmt::format("the {} of \"{}\" is not a list of at most {} sizes", key, name, kMaxDimensions));
  }
  return list->get<std::vector<std::int64_t>>();
}

Entry parse_entry(const InputFile& file, const std::string& name, const Json& tensor) {
  const auto type_name = tensor.find("dtype");
  if (type_name == tensor.end() || !type_name->is_string()) {
    refuse_damaged(file, fmt::format("\"{}\" has no dtype", name));
  }
  const auto* type = std::ranges::find(kTypeNames, type_name->get_ref<const std::string&>(), &TypeName::name);
  if (type == kTypeNames.end()) {
    throw InputError(
        fmt::format("{} holds \"{}\" as {}, a type that dt cannot read. Use the model's BF16, F16 or F32 "
                    "files.",
                    file.path().string(), name, type_name->get_ref<const std::string&>()));
  }
  const auto shape = parse_sizes(file, name, tensor, "shape");
  const auto offsets = parse_sizes(file, name, tensor, "data_offsets");
  std::int64_t bytes = width_of(type->dtype);
  for (const std::int64_t size : shape) {
    // An empty tensor has strides too, and they must not overflow either.
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes)) {
      refuse_damaged(file, fmt::format("the shape of \"{}\" is too large", name));
    }
  }
  if (std::ranges::count(shape, 0) > 0) {
    bytes = 0;
  }
  if (offsets.size() != 2 || offsets[1] - offsets[0] != bytes) {
    refuse_damaged(file, fmt::format("the data_offsets of \"{}\" do not span the {} bytes of its shape", name, bytes));
  }
  return {name, type->dtype, shape, offsets[0], offsets[1]};
}

std::int64_t read_header_bytes(const InputFile& file) {
  if (file.size() < kLengthBytes) {
    refuse_truncated(file, kLengthBytes);
  }
  std::uint64_t length = 0;
  file.read(0, kLengthBytes, &length);
  if (length > kMaxJsonBytes) {
    throw InputError(fmt::format("{} is not a safetensors file: its header would take {} bytes, and the limit is {}.",
                                 file.path().string(), length, kMaxJsonBytes));
  }
  if (std::cmp_greater(kLengthBytes + length, file.size())) {
    refuse_truncated(file, kLengthBytes + length);
  }
  return static_cast<std::int64_t>(length);
}

/// Expects `entries` in the order of their offsets.
void check_coverage(const InputFile& file, std::span<const Entry> entries, std::int64_t data_start) {
  std::int64_t covered = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != covered) {
      refuse_damaged(file, fmt::format("\"{}\" does not begin where the tensor before it ends", entry.name));
    }
    covered = entry.end;
  }
  const std::int64_t present = file.size() - data_start;
  if (present < covered) {
    refuse_truncated(file, static_cast<std::uint64_t>(data_start) + static_cast<std::uint64_t>(covered));
  }
  if (present > covered) {
    refuse_damaged(file, fmt::format("{} bytes follow its last tensor", present - covered));
  }
}

std::string_view type_name_of(const NamedTensor& tensor) {
  const auto* type = std::ranges::find(kTypeNames, tensor.second.dtype, &TypeName::dtype);
  if (type == kTypeNames.end()) {
    throw InputError(fmt::format("cannot save \"{}\": safetensors has no type {}. Convert the tensor first.",
                                 tensor.first, c10::toString(tensor.second.dtype)));
  }
  return type->name;
}

/// Wide types go first, which aligns every tensor without the gaps that the format forbids.
std::vector<std::int64_t> lay_out(std::span<const NamedTensor> tensors) {
  std::vector<std::int64_t> offsets(tensors.size());
  std::int64_t end = 0;
  for (const std::int64_t width : {8, 4, 2, 1}) {
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      if (width_of(tensors[i].second.dtype) == width) {
        offsets[i] = std::exchange(end, end + bytes_of(tensors[i].second));
      }
    }
  }
  return offsets;
}

} // namespace

std::int64_t bytes_of(const StoredTensor& tensor) {
  return c10::multiply_integers(tensor.shape) * width_of(tensor.dtype);
}

std::vector<NamedTensor> open(const std::filesystem::path& path, std::map<std::string, std::string>* metadata) {
  const auto file = std::make_shared<const InputFile>(path);
  refuse_lookalikes(*file);
  const std::int64_t header_bytes = read_header_bytes(*file);
  const std::int64_t data_start = kLengthBytes + header_bytes;
  const Json header = parse_object(*file, kLengthBytes, header_bytes, "header");

  std::vector<Entry> entries;
  for (const auto& [name, tensor] : header.get_ref<const Json::object_t&>()) {
    if (name != kMetadataKey) {
      entries.push_back(parse_entry(*file, name, tensor));
    } else if (metadata != nullptr && tensor.is_object()) {
      for (const auto& [key, value] : tensor.get_ref<const Json::object_t&>()) {
        if (value.is_string()) {
          metadata->emplace(key, value.get<std::string>());
        }
      }
    }
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  check_coverage(*file, entries, data_start);

  std::vector<NamedTensor> tensors;
  tensors.reserve(entries.size());
  for (const Entry& entry : entries) {
    const FileRange read{file, data_start + entry.begin, entry.shape, entry.dtype};
    tensors.emplace_back(entry.name, StoredTensor{entry.shape, entry.dtype, read, path.string()});
  }
  return tensors;
}

Index open_index(const std::filesystem::path& path) {
  const InputFile file(path);
  refuse_lookalikes(file);
  if (file.size() > kMaxJsonBytes) {
    refuse_damaged(file, fmt::format("an index takes at most {} bytes", kMaxJsonBytes));
  }
  const Json content = parse_object(file, 0, file.size(), "content");
  const auto files = content.find("weight_map");
  if (files == content.end() || !files->is_object()) {
    refuse_damaged(file, "it has no weight_map");
  }
  Index index;
  for (const auto& [name, value] : files->get_ref<const Json::object_t&>()) {
    const std::string shard = value.is_string() ? value.get<std::string>() : "";
    if (shard.empty() || shard.find('/') != std::string::npos) {
      refuse_damaged(file, fmt::format("it does not place \"{}\" in a file of its own folder", name));
    }
    index.emplace(name, shard);
  }
  return index;
}

void write(OutputFile& file, std::span<const NamedTensor> tensors, const std::map<std::string, std::string>& metadata) {
  const std::vector<std::int64_t> offsets = lay_out(tensors);
  Json header = Json::object();
  if (!metadata.empty()) {
    header[kMetadataKey] = metadata;
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, tensor] = tensors[i];
    if (name == kMetadataKey) {
      throw InputError(fmt::format("cannot save a tensor as \"{}\", which safetensors reserves. Rename it.", name));
    }
    header[name] = {{"dtype", type_name_of(tensors[i])},
                    {"shape", tensor.shape},
                    {"data_offsets", Json::array({offsets[i], offsets[i] + bytes_of(tensor)})}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::int64_t header_bytes = std::ssize(text);
  file.write(0, kLengthBytes, &header_bytes);
  file.write(kLengthBytes, header_bytes, text.data());

  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [name, stored] = tensors[i];
    const at::Tensor tensor = stored.read();
    TORCH_CHECK(tensor.is_cpu() && tensor.is_contiguous() && tensor.scalar_type() == stored.dtype &&
                    tensor.sizes().equals(stored.shape),
                "\"", name, "\" was not read as the contiguous CPU tensor that its StoredTensor describes");
    file.write(kLengthBytes + header_bytes + offsets[i], bytes_of(stored), tensor.const_data_ptr());
    if (const FileRange* source = file_range_of(stored)) {
      source->file->check_unchanged();
    }
  }
}

void write_index(OutputFile& file, const Index& index, std::int64_t total_bytes) {
  const std::string text = Json{{"metadata", {{"total_size", total_bytes}}}, {"weight_map", index}}.dump(2) + "\n";
  file.write(0, std::ssize(text), text.data());
}

} // namespace dt::safetensors
