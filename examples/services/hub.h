#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace dt::examples {

struct HubOptions {
  /// This is a branch, tag or commit. Empty is "main".
  std::string revision;
  /// Empty leaves it to the Hub's client: HF_TOKEN, or what `hf auth login` stored.
  std::string token;
  /// This is set only if the user gave --cache_dir. It is searched before the Hub's own cache, and downloads go there.
  std::filesystem::path cache_dir;
};

enum class HubKind : std::uint8_t { Model, Dataset };

/// Paths within a repository, such as "vae/config.json", sorted.
using HubFiles = std::vector<std::string>;

struct HubRequest {
  HubKind kind = HubKind::Model;
  /// An id looks like "owner/name".
  std::string id;
  /// Names the flag that gave the id, for messages: "--dataset_name".
  std::string flag;
  /// Picks the files to download from the repository's.
  std::function<HubFiles(const HubFiles& listed)> choose;
  /// This says whether a cached snapshot will do, where nothing lists the repository's files. If unset, any will that
  /// holds a file which `choose` takes.
  std::function<bool(const std::filesystem::path& snapshot)> suffices;
  /// This says the same where they are listed. If unset, the snapshot must hold all that `choose` takes.
  std::function<bool(const std::filesystem::path& snapshot, const HubFiles& listed)> matches;
  /// Half of a download may look like a whole one, so a listing is asked for unless a single file is wanted.
  bool needs_listing = true;
  /// If set, a failure advises this, and not a download of the whole repository.
  std::string remedy;
};

/// Says whether it is a letter or a digit of ASCII, or an underscore.
[[nodiscard]] bool is_word_letter(char letter);

/// Says whether `text` has the form of an id: "name" or "owner/name". A path that exists should be tried first.
[[nodiscard]] bool is_hub_id(const std::string& text);

/// Gives the folder that holds the repository's files: from the local cache, which is read directly, or else after a
/// download. Every rank calls it, and one for each machine downloads. An interrupted download is completed. With
/// HF_HUB_OFFLINE, and in a rehearsal, only the cache is read. Throws InputError.
[[nodiscard]] std::filesystem::path hub_snapshot(const HubRequest& request, const HubOptions& options);

/// Lists the snapshots in the local caches, of the model `id` or else of all models, in a fixed order.
[[nodiscard]] std::vector<std::filesystem::path> cached_models(const HubOptions& options, const std::string& id = {});

/// Gives the files under a folder, named as a repository's are. Links to files count, unless they lead nowhere.
[[nodiscard]] HubFiles files_under(const std::filesystem::path& folder);

} // namespace dt::examples
