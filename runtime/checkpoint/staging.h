#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dt::runtime::checkpoint {

/// The hidden folder in which a checkpoint is written, and its way from there to its name.
///
/// Note [One keeper for each file system]
/// Every rank tries to make the folder, and writes its shard into it. The rank that succeeds is its *keeper*, and alone
/// does the rest. So there is one keeper where the machines share a file system and one each where they do not, and
/// nobody has to know which it is.
class Staging {
 public:
  /// `token` is the same on all ranks, and new for each checkpoint.
  Staging(const std::filesystem::path& folder, std::string token);
  ~Staging() { discard(); }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  void create();
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  [[nodiscard]] bool is_keeper() const { return keeper_; }

  // The rest is for a keeper; but for complete(), other ranks may call it to no effect.

  /// Does all that takes space, once the `ranks` shards are on the disk.
  void complete(const std::string& manifest, int ranks);
  /// One rename makes it the checkpoint: of the folder, or of the manifest into a folder that exists.
  void publish();
  /// For when every keeper has published: removes what this checkpoint makes needless.
  void settle(const std::vector<std::filesystem::path>& replaced);
  /// Undoes what is not settled, as far as that leaves an earlier checkpoint whole.
  void discard() noexcept;

 private:
  [[nodiscard]] std::filesystem::path hidden_name(const std::filesystem::path& folder) const;
  void remove_checkpoint(const std::filesystem::path& old) const;

  std::filesystem::path folder_;
  std::string token_;
  std::filesystem::path path_;
  bool keeper_ = false;
  bool in_place_ = false;
  bool renamed_ = false;
  /// Shards that have moved into an existing folder, and that no manifest there names yet.
  std::vector<std::filesystem::path> moved_;
};

} // namespace dt::runtime::checkpoint
