#pragma once

// The stored format, which docs/files.md describes.

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "dt/optimizer.h"

namespace dt::runtime::checkpoint {

inline constexpr const char* kManifestName = "dt_checkpoint.json";
inline constexpr std::int64_t kLargestManifest = std::int64_t{256} << 20;

/// Consecutive elements of a flattened tensor, held by one shard as a tensor of their own.
struct Piece {
  std::size_t shard = 0;
  std::int64_t begin = 0;
  std::int64_t count = 0;
  std::string checksum;
};

struct Entry {
  at::ScalarType dtype = at::kFloat;
  std::vector<std::int64_t> shape;
  /// The pieces are in order, without gaps.
  std::vector<Piece> pieces;
};

/// A safetensors file. Its header and its pieces are all of its bytes.
struct Shard {
  std::string name;
  std::int64_t bytes = 0;
  std::int64_t header_bytes = 0;
  std::string header_checksum;
};

struct Manifest {
  struct Optimizer {
    std::vector<OptimizerOptions> groups;
    std::size_t models = 0;
    int hopeless_steps = 0;
  };
  struct Scale {
    double value = 1;
    int finite_in_a_row = 0;
  };

  /// There is one shard for each rank that saved.
  std::vector<Shard> shards;
  std::map<std::string, Entry> entries;
  std::vector<Optimizer> optimizers;
  /// The updates that each parameter has had, by the key of its weights.
  std::map<std::string, std::int64_t> steps;
  /// The key of a tied parameter's weights, by each of its other keys.
  std::map<std::string, std::string> aliases;
  /// Only a run in fp16 has a loss scale.
  std::optional<Scale> loss_scale;
};

/// XXH3 in 128 bits, as 32 hexadecimal digits.
[[nodiscard]] std::string checksum_of(std::string_view bytes);
[[nodiscard]] std::string checksum_of(const at::Tensor& contiguous);

/// The piece's name in its shard.
[[nodiscard]] std::string piece_name(const std::string& key, const Piece& piece);
[[nodiscard]] std::string shard_name(const std::string& token, int rank);
[[nodiscard]] bool is_shard_name(std::string_view name);
/// The value of --optimizer_state.
[[nodiscard]] const char* name_of(StateType type);

[[nodiscard]] std::string to_json(const Manifest& manifest);
/// Joins the ranks' parts, each given by to_json. The first supplies all but the others' shards and pieces.
[[nodiscard]] Manifest merge(const std::vector<std::string>& parts);
/// Takes any bytes. Throws DamagedCheckpoint, or a plain InputError for a format that only a later release reads.
[[nodiscard]] Manifest parse_manifest(std::string_view json);

/// Puts a checksum of all the rest in front of an object's members. The result is still JSON.
[[nodiscard]] std::string seal(std::string_view json);
[[nodiscard]] bool is_sealed(std::string_view text);

} // namespace dt::runtime::checkpoint
