#include "runtime/checkpoint/manifest.h"

#include <fmt/format.h>
#include <xxhash.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "base/json.h"
#include "dt/checkpoint.h"

namespace dt::runtime::checkpoint {
namespace {

using Json = nlohmann::json;

/// Format 1 names no rule, since it has only AdamW.
constexpr int kFormat = 2;
constexpr std::size_t kMostDimensions = 64;
/// Far above any size or count, and far enough below 2^63 that sums and byte counts do not overflow.
constexpr std::int64_t kLargestNumber = std::int64_t{1} << 56;
constexpr std::int64_t kLargestCounter = std::numeric_limits<int>::max() / 2;
constexpr std::string_view kShardPrefix = "dt_state-";
constexpr std::string_view kShardSuffix = ".safetensors";
constexpr std::array kStateNames{"fp32", "8bit", "8bit_sr", "fp32_sr"};

void require(bool holds, std::string_view what) {
  if (!holds) {
    throw DamagedCheckpoint(fmt::format("{} is invalid: {}", kManifestName, what));
  }
}

std::int64_t number(const Json& value, std::int64_t most = kLargestNumber) {
  require(value.is_number_unsigned() && std::cmp_less_equal(value.get<std::uint64_t>(), most),
          "a count is out of range");
  return value.get<std::int64_t>();
}

const Json::array_t& list(const Json& parent, const char* name) {
  return parent.at(name).get_ref<const Json::array_t&>();
}

const Json::object_t& members(const Json& parent, const char* name) {
  return parent.at(name).get_ref<const Json::object_t&>();
}

at::ScalarType read_type(const std::string& name) {
  for (int index = 0; index < static_cast<int>(at::ScalarType::Undefined); ++index) {
    const auto type = static_cast<at::ScalarType>(index);
    if (name == c10::toString(type) && !c10::isQIntType(type)) {
      return type;
    }
  }
  throw InputError(
      fmt::format("{} names the type {}, which this LibTorch lacks. Build dt with a newer one.", kManifestName, name));
}

Entry read_entry(const Json& json) {
  Entry entry{.dtype = read_type(json.at("dtype"))};
  for (const Json& size : list(json, "shape")) {
    entry.shape.push_back(number(size));
  }
  for (const Json& piece : list(json, "pieces")) {
    entry.pieces.push_back(
        {static_cast<std::size_t>(number(piece.at(0))), number(piece.at(1)), number(piece.at(2)), piece.at(3)});
  }
  return entry;
}

ProdigyOptions read_prodigy(const Json& json) {
  const Json& beta3 = json.at("beta3");
  return {.beta3 = beta3.is_null() ? std::nullopt : std::optional(beta3.get<double>()),
          .decouple = json.at("decouple"),
          .use_bias_correction = json.at("use_bias_correction"),
          .safeguard_warmup = json.at("safeguard_warmup"),
          .d0 = json.at("d0"),
          .d_coef = json.at("d_coef")};
}

Json json_of(const ProdigyOptions& options) {
  return {{"beta3", options.beta3 ? Json(*options.beta3) : Json()},
          {"decouple", options.decouple},
          {"use_bias_correction", options.use_bias_correction},
          {"safeguard_warmup", options.safeguard_warmup},
          {"d0", options.d0},
          {"d_coef", options.d_coef}};
}

Manifest::Optimizer read_optimizer(const Json& json, std::int64_t format) {
  const std::string rule = format > 1 ? json.at("rule").get<std::string>() : OptimizerOptions().rule;
  const auto* state = std::ranges::find(kStateNames, json.at("state").get<std::string>());
  require(state != kStateNames.end(), "an optimizer's state is of no known type");
  Manifest::Optimizer optimizer{.models = static_cast<std::size_t>(number(json.at("models"))),
                                .hopeless_steps = static_cast<int>(number(json.at("hopeless_steps"), kLargestCounter))};
  for (const Json& group : list(json, "groups")) {
    optimizer.groups.push_back({group.at("lr"), group.at("beta1"), group.at("beta2"), group.at("eps"),
                                group.at("weight_decay"), static_cast<StateType>(state - kStateNames.begin()), rule,
                                rule == Prodigy::kRule ? read_prodigy(group.at("prodigy")) : ProdigyOptions()});
  }
  require(!optimizer.groups.empty(), "an optimizer has no group");
  return optimizer;
}

/// A tensor may still lack the pieces of other ranks.
Manifest read_part(const Json& json) {
  const std::int64_t format = number(json.at("format"));
  if (format < 1 || format > kFormat) {
    throw InputError(fmt::format("{} is of format {}, and this dt reads formats 1 to {}. Update dt.", kManifestName,
                                 format, kFormat));
  }
  Manifest manifest;
  for (const Json& shard : list(json, "shards")) {
    manifest.shards.push_back(
        {shard.at("name"), number(shard.at("bytes")), number(shard.at("header_bytes")), shard.at("header_checksum")});
  }
  for (const auto& [key, entry] : members(json, "tensors")) {
    manifest.entries[key] = read_entry(entry);
  }
  for (const Json& optimizer : list(json, "optimizers")) {
    manifest.optimizers.push_back(read_optimizer(optimizer, format));
  }
  for (const auto& [key, steps] : members(json, "steps")) {
    manifest.steps[key] = number(steps);
  }
  for (const auto& [alias, key] : members(json, "aliases")) {
    manifest.aliases[alias] = key.get<std::string>();
  }
  if (const Json& scale = json.at("loss_scale"); !scale.is_null()) {
    manifest.loss_scale = {scale.at("value"), static_cast<int>(number(scale.at("finite_in_a_row"), kLargestCounter))};
  }
  return manifest;
}

void check_entry(const std::string& key, const Entry& entry, std::vector<std::int64_t>& unclaimed_bytes) {
  require(entry.shape.size() <= kMostDimensions, "a shape is too long");
  std::int64_t numel = 1;
  for (const std::int64_t size : entry.shape) {
    require(!__builtin_mul_overflow(numel, std::max<std::int64_t>(size, 1), &numel) && numel <= kLargestNumber,
            "a shape is too large");
  }
  numel = std::ranges::count(entry.shape, 0) > 0 ? 0 : numel;
  std::int64_t covered = 0;
  for (const Piece& piece : entry.pieces) {
    require(piece.shard < unclaimed_bytes.size() && piece.begin == covered && piece.begin < numel && piece.count > 0,
            "a piece of " + key + " is out of place");
    covered += piece.count;
    unclaimed_bytes[piece.shard] -= piece.count * static_cast<std::int64_t>(c10::elementSize(entry.dtype));
    require(unclaimed_bytes[piece.shard] >= 0, "a shard is smaller than its pieces");
  }
  require(covered == numel, "the pieces of " + key + " do not cover it");
}

void check_whole(const Manifest& manifest) {
  require(!manifest.shards.empty(), "it lists no shard");
  std::vector<std::int64_t> unclaimed_bytes;
  for (const Shard& shard : manifest.shards) {
    require(is_shard_name(shard.name), "a shard is not a file of the checkpoint's own folder");
    require(shard.header_bytes <= kLargestManifest, "a shard's header is too large");
    unclaimed_bytes.push_back(shard.bytes - shard.header_bytes);
  }
  for (const auto& [key, entry] : manifest.entries) {
    check_entry(key, entry, unclaimed_bytes);
  }
  require(std::ranges::count(unclaimed_bytes, 0) == std::ssize(unclaimed_bytes),
          "a shard has bytes without a checksum");
  for (const auto& [alias, key] : manifest.aliases) {
    require(manifest.entries.contains(key), alias + " is tied to nothing");
  }
  require(!manifest.loss_scale || manifest.loss_scale->value >= 1, "the loss scale is below 1");
}

std::string seal_for(std::string_view rest) {
  return fmt::format(R"({{"checksum":"{}",)", checksum_of(rest));
}

} // namespace

std::string checksum_of(std::string_view bytes) {
  XXH128_canonical_t digest;
  XXH128_canonicalFromHash(&digest, XXH3_128bits(bytes.data(), bytes.size()));
  std::string digits;
  for (const unsigned char byte : digest.digest) {
    digits += fmt::format("{:02x}", byte);
  }
  return digits;
}

std::string checksum_of(const at::Tensor& contiguous) {
  return checksum_of(std::string_view(static_cast<const char*>(contiguous.const_data_ptr()), contiguous.nbytes()));
}

std::string piece_name(const std::string& key, const Piece& piece) {
  return fmt::format("{}@{}", key, piece.begin);
}

std::string shard_name(const std::string& token, int rank) {
  return fmt::format("{}{}-{:05}{}", kShardPrefix, token, rank, kShardSuffix);
}

bool is_shard_name(std::string_view name) {
  return name.starts_with(kShardPrefix) && name.ends_with(kShardSuffix) &&
         std::ranges::all_of(name, [](char letter) { return letter > ' ' && letter != '/'; });
}

const char* name_of(StateType type) {
  return kStateNames.at(static_cast<std::size_t>(type));
}

std::string to_json(const Manifest& manifest) {
  Json json{{"format", kFormat},           {"shards", Json::array()}, {"tensors", Json::object()},
            {"optimizers", Json::array()}, {"steps", manifest.steps}, {"aliases", manifest.aliases},
            {"loss_scale", nullptr}};
  for (const Shard& shard : manifest.shards) {
    json["shards"].push_back({{"name", shard.name},
                              {"bytes", shard.bytes},
                              {"header_bytes", shard.header_bytes},
                              {"header_checksum", shard.header_checksum}});
  }
  for (const auto& [key, entry] : manifest.entries) {
    Json pieces = Json::array();
    for (const Piece& piece : entry.pieces) {
      pieces.push_back(Json::array({piece.shard, piece.begin, piece.count, piece.checksum}));
    }
    json["tensors"][key] = {{"dtype", c10::toString(entry.dtype)}, {"shape", entry.shape}, {"pieces", pieces}};
  }
  for (const Manifest::Optimizer& optimizer : manifest.optimizers) {
    Json groups = Json::array();
    for (const OptimizerOptions& group : optimizer.groups) {
      groups.push_back({{"lr", group.lr},
                        {"beta1", group.beta1},
                        {"beta2", group.beta2},
                        {"eps", group.eps},
                        {"weight_decay", group.weight_decay}});
      if (group.rule == Prodigy::kRule) {
        groups.back()["prodigy"] = json_of(group.prodigy);
      }
    }
    json["optimizers"].push_back({{"rule", optimizer.groups.front().rule},
                                  {"state", name_of(optimizer.groups.front().state)},
                                  {"groups", groups},
                                  {"models", optimizer.models},
                                  {"hopeless_steps", optimizer.hopeless_steps}});
  }
  if (const auto& scale = manifest.loss_scale) {
    json["loss_scale"] = {{"value", scale->value}, {"finite_in_a_row", scale->finite_in_a_row}};
  }
  return json.dump();
}

Manifest merge(const std::vector<std::string>& parts) {
  Manifest whole = read_part(Json::parse(parts.front()));
  for (std::size_t rank = 1; rank < parts.size(); ++rank) {
    const Manifest part = read_part(Json::parse(parts[rank]));
    whole.shards.push_back(part.shards.at(0));
    for (const auto& [key, entry] : part.entries) {
      auto& pieces = whole.entries.try_emplace(key, Entry{entry.dtype, entry.shape}).first->second.pieces;
      pieces.insert(pieces.end(), entry.pieces.begin(), entry.pieces.end());
    }
  }
  for (auto& [key, entry] : whole.entries) {
    std::ranges::sort(entry.pieces, {}, &Piece::begin);
  }
  check_whole(whole);
  return whole;
}

Manifest parse_manifest(std::string_view json) {
  try {
    Manifest manifest = read_part(parse_json(json));
    check_whole(manifest);
    return manifest;
  } catch (const Json::exception& error) {
    throw DamagedCheckpoint(fmt::format("{} is invalid: {}", kManifestName, error.what()));
  }
}

std::string seal(std::string_view json) {
  const std::string rest = fmt::format("{}\n", json.substr(1));
  return seal_for(rest) + rest;
}

bool is_sealed(std::string_view text) {
  const std::size_t length = seal_for({}).size();
  return text.size() > length && text.starts_with(seal_for(text.substr(length)));
}

} // namespace dt::runtime::checkpoint
