#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dt/checkpoint.h"
#include "partition/layout.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/peers.h"

namespace dt::runtime::checkpoint {

/// What a rank wants of one stored tensor.
struct Request {
  partition::Range entries;
  /// Gets them in runs, in any order, as flat CPU tensors that it must not keep.
  std::function<void(partition::Range, const at::Tensor&)> take;

  /// Makes the request that fills all of a contiguous CPU tensor.
  [[nodiscard]] static Request to_fill(const at::Tensor& target);
};

/// A checkpoint's files, checked, and which rank can read which.
class Reader {
 public:
  /// Collective. Throws DamagedCheckpoint on all ranks alike.
  Reader(Peers& peers, std::filesystem::path folder);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// The keys that start with `prefix`.
  [[nodiscard]] std::vector<std::string> keys(const std::string& prefix) const;
  [[nodiscard]] const NamedBytes& shared() const { return shared_; }
  [[nodiscard]] const NamedBytes& own(int rank) const;

  /// Collective. Fills each rank's requests, which are by key. A piece that a rank cannot read is sent to it.
  void deliver(Peers& peers, const std::map<std::string, Request>& requests) const;
  /// A whole tensor, from the files that this process sees.
  [[nodiscard]] at::Tensor read(const std::string& key) const;

 private:
  void read_manifest(Peers& peers);
  void check_shards(Peers& peers);
  /// Opens it, and checks part `part` of `parts` of its pieces.
  void check_shard(std::size_t index, std::size_t part, std::size_t parts);
  void read_named_bytes(Peers& peers);
  [[nodiscard]] at::Tensor read_piece(const std::string& key, const Piece& piece) const;
  [[noreturn]] void refuse(const std::string& cause) const;

  std::filesystem::path folder_;
  Manifest manifest_;
  /// A shard is present if this rank has a sound copy of it.
  std::vector<std::optional<Weights>> shards_;
  NamedBytes shared_;
  /// There is an entry for each rank that saved, and then an empty one.
  std::vector<NamedBytes> own_;
};

} // namespace dt::runtime::checkpoint
