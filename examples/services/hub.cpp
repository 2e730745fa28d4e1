#include "examples/services/hub.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>
#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <iostream>
#include <optional>
#include <system_error>
#include <utility>

#include "base/descriptor.h"
#include "base/environment.h"
#include "base/files.h"
#include "base/text.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "dt/run.h"
#include "examples/services/helper.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kListingVersion = 1;

fs::path path_in(const char* variable) {
  return expand_home(environment_variable(variable));
}

/// Gives the folder in which the Hub's client keeps its cache.
fs::path usual_cache() {
  for (const auto& [variable, below] : {std::pair("HF_HUB_CACHE", ""), std::pair("HUGGINGFACE_HUB_CACHE", ""),
                                        std::pair("HF_HOME", "hub"), std::pair("XDG_CACHE_HOME", "huggingface/hub")}) {
    if (!path_in(variable).empty()) {
      return path_in(variable) / below;
    }
  }
  return path_in("HOME") / ".cache/huggingface/hub";
}

/// Ranks and runs that share a cache take turns. Where the file system has no locks, the client's own keep it whole.
class CacheLock {
 public:
  explicit CacheLock(const fs::path& file) : lock_(create(file)) {
    while (flock(lock_.number(), LOCK_EX | LOCK_NB) != 0 && (errno == EWOULDBLOCK || errno == EINTR)) {
      report_progress();
      usleep(200'000);
    }
  }

 private:
  static int create(const fs::path& file) {
    std::error_code ignored;
    fs::create_directories(file.parent_path(), ignored);
    return open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  }

  Descriptor lock_;
};

class Repository {
 public:
  Repository(const HubRequest& request, const HubOptions& options)
      : request_(request),
        options_(options),
        kind_(request.kind == HubKind::Model ? "model" : "dataset"),
        revision_(options.revision.empty() ? "main" : options.revision),
        name_(kind_ + "s--" + request.id),
        caches_{usual_cache()} {
    if (const std::size_t slash = name_.find('/'); slash != std::string::npos) {
      name_.replace(slash, 1, "--");
    }
    if (!options.cache_dir.empty()) {
      caches_.insert(caches_.begin(), options.cache_dir);
    }
  }

  [[nodiscard]] fs::path find() const {
    if (const fs::path snapshot = cached(Proof::Listing); !snapshot.empty()) {
      return snapshot;
    }
    if (hub_is_offline() || rehearsing()) {
      return do_without(hub_is_offline() ? "HF_HUB_OFFLINE forbids a download" : "a rehearsal downloads nothing");
    }
    const CacheLock lock(caches_.front() / ".locks" / name_ / "dt.lock");
    if (const fs::path snapshot = cached(Proof::Listing); !snapshot.empty()) {
      return snapshot;
    }
    try {
      const fs::path unlisted = request_.kind == HubKind::Model ? cached(Proof::None) : fs::path();
      return !unlisted.empty() && prove(unlisted) ? unlisted : download();
    } catch (const ServiceError& error) {
      const char* unproven =
          cached(Proof::None).empty() ? "" : ". If you know the cached copy to be whole, set HF_HUB_OFFLINE=1";
      refuse(fmt::format("the download failed: {}{}", error.what(), unproven));
    }
  }

 private:
  /// This says what shows that a snapshot is whole.
  enum class Proof : std::uint8_t { Listing, None };

  /// Older clients leave no listing, and their caches are all that a user who has turned the Hub off has.
  [[nodiscard]] fs::path do_without(const std::string& cause) const {
    fs::path snapshot = cached(Proof::None);
    if (snapshot.empty()) {
      refuse(cause);
    }
    std::cerr << fmt::format("warning: nothing shows whether the cache holds all of {}, and {}.{}\n", request_.id,
                             cause, request_.kind == HubKind::Dataset ? " Check the number of samples." : "");
    return snapshot;
  }

  [[nodiscard]] fs::path snapshot_in(const fs::path& cache) const {
    const fs::path reference = cache / name_ / "refs" / revision_;
    const std::string commit = is_file(reference) ? std::string(trimmed(read_file(reference))) : revision_;
    const fs::path snapshot = cache / name_ / "snapshots" / commit;
    return !commit.empty() && is_folder(snapshot) ? snapshot : fs::path();
  }

  /// Gives an empty path if no snapshot will do.
  [[nodiscard]] fs::path cached(Proof proof) const {
    for (const fs::path& cache : caches_) {
      const fs::path snapshot = snapshot_in(cache);
      if (!snapshot.empty() && suffices(snapshot, cache, proof)) {
        return snapshot;
      }
    }
    return {};
  }

  /// Gives the file in which a commit's files are noted before any is downloaded.
  [[nodiscard]] fs::path listing_of(const fs::path& cache, const std::string& commit) const {
    return cache / name_ / fmt::format(".dt-files-{}.json", commit);
  }

  /// Gives all of the repository's files at a snapshot's commit, if dt or the Hub's client has noted them.
  [[nodiscard]] std::optional<HubFiles> listed_for(const fs::path& snapshot, const fs::path& cache) const {
    const auto parse = [](const fs::path& file) {
      return json::parse(read_file(file), nullptr, /*allow_exceptions=*/false);
    };
    if (const fs::path file = listing_of(cache, snapshot.filename()); is_file(file)) {
      const json listing = parse(file);
      const bool known = listing.is_object() && listing.value("version", 0) == kListingVersion;
      return known ? listing.value("files", HubFiles()) : HubFiles();
    }
    if (const fs::path file = cache / name_ / "trees" / (snapshot.filename().string() + ".json"); is_file(file)) {
      if (const json tree = parse(file);
          tree.is_object() && tree.value("format_version", 0) == 1 && tree.contains("files")) {
        HubFiles names;
        for (const auto& entry : tree.at("files").items()) {
          names.push_back(entry.key());
        }
        return names;
      }
    }
    return std::nullopt;
  }

  void note_listing(const fs::path& cache, const std::string& commit, const HubFiles& listed) const {
    write_file(listing_of(cache, commit), json{{"version", kListingVersion}, {"files", listed}}.dump());
  }

  [[nodiscard]] bool matches(const fs::path& snapshot, const HubFiles& listed) const {
    if (request_.matches) {
      return request_.matches(snapshot, listed);
    }
    const HubFiles files = request_.choose(listed);
    return !files.empty() &&
           std::ranges::all_of(files, [&](const std::string& name) { return is_file(snapshot / name); });
  }

  [[nodiscard]] bool suffices(const fs::path& snapshot, const fs::path& cache, Proof proof) const {
    if (request_.needs_listing) {
      if (const auto listed = listed_for(snapshot, cache)) {
        return matches(snapshot, *listed);
      }
      if (proof == Proof::Listing) {
        return false;
      }
    }
    return request_.suffices ? request_.suffices(snapshot) : !request_.choose(files_under(snapshot)).empty();
  }

  [[nodiscard]] json command(const char* name, const std::string& revision) const {
    return {{"command", name},      {"id", request_.id},       {"kind", kind_},
            {"revision", revision}, {"token", options_.token}, {"cache", caches_.front().string()}};
  }

  /// Asks the Hub for a revision's commit and its files.
  [[nodiscard]] std::pair<std::string, HubFiles> list(const std::string& revision) const {
    const json listing = Helper("huggingface_hub", command("list", revision)).wait(5 * service_timeout());
    auto listed = listing.value("files", HubFiles());
    std::ranges::sort(listed);
    return {fs::path(listing.value("commit", "")).filename(), listed};
  }

  /// Compares a snapshot with its own commit, so that a model which is whole is not downloaded again for a newer one.
  [[nodiscard]] bool prove(const fs::path& snapshot) const {
    const HubFiles listed = list(snapshot.filename()).second;
    try {
      note_listing(snapshot.parent_path().parent_path().parent_path(), snapshot.filename(), listed);
    } catch (const std::system_error& error) { // A cache that many share may be read-only.
      std::cerr << fmt::format("note: each start will ask the Hub about {}: {}\n", request_.id, error.what());
    }
    return matches(snapshot, listed);
  }

  [[nodiscard]] fs::path download() const {
    const auto [commit, listed] = list(revision_);
    const HubFiles files = request_.choose(listed);
    if (files.empty()) {
      throw InputError(fmt::format(
          "{}: the Hub's {} {} holds none of the files that are needed.{}", request_.flag, kind_, request_.id,
          request_.kind == HubKind::Model
              ? " Name a model in diffusers' format, or one file as owner/name/file.safetensors."
              : ""));
    }
    std::cerr << fmt::format("Downloading {} file{} of {} into {}\n", files.size(), files.size() == 1 ? "" : "s",
                             request_.id, caches_.front().string());
    json message = command("download", revision_);
    message["files"] = files;
    make_writable_folder(caches_.front() / name_, "--cache_dir");
    note_listing(caches_.front(), commit, listed);
    return Helper("huggingface_hub", message, /*shows_progress=*/true).wait_for_transfer().value("folder", "");
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    std::string state = fmt::format("is not in the cache at {}", caches_.front().string());
    for (const fs::path& cache : caches_) {
      if (const fs::path snapshot = snapshot_in(cache); !snapshot.empty()) {
        state = fmt::format("lacks some files, or any sign that it is whole, in the cache at {}", snapshot.string());
        break;
      }
    }
    if (!request_.remedy.empty()) {
      throw InputError(fmt::format("{} {}, and {}. {}", request_.id, state, cause, request_.remedy));
    }
    throw InputError(
        fmt::format("{}: there is no folder \"{}\". The Hub's {} of that name{} {}, and {}. Correct the "
                    "path, or fetch it with `hf download {}{}`.",
                    request_.flag, request_.id, kind_, options_.revision.empty() ? "" : " at --revision " + revision_,
                    state, cause, request_.id, request_.kind == HubKind::Model ? "" : " --repo-type dataset"));
  }

  const HubRequest& request_;
  const HubOptions& options_;
  std::string kind_;
  std::string revision_;
  /// This names its folder in a cache.
  std::string name_;
  /// Downloads go to the first.
  std::vector<fs::path> caches_;
};

bool is_name(std::string_view word) {
  constexpr std::size_t kLongest = 96;
  return !word.empty() && word.size() <= kLongest && is_word_letter(word.front()) && is_word_letter(word.back()) &&
         word.find("..") == std::string_view::npos && word.find("--") == std::string_view::npos &&
         std::ranges::all_of(word,
                             [&](char letter) { return is_word_letter(letter) || letter == '-' || letter == '.'; });
}

} // namespace

bool is_word_letter(char letter) {
  return (letter >= '0' && letter <= '9') || (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
         letter == '_';
}

bool is_hub_id(const std::string& text) {
  const std::size_t slash = text.find('/');
  return is_name(text.substr(0, slash)) && (slash == std::string::npos || is_name(text.substr(slash + 1)));
}

fs::path hub_snapshot(const HubRequest& request, const HubOptions& options) {
  if (!is_hub_id(request.id)) {
    throw InputError(fmt::format("{}: there is no folder \"{}\", and that is not a Hub id such as owner/name.",
                                 request.flag, request.id));
  }
  if (options.revision.starts_with('/') || options.revision.find("..") != std::string::npos) {
    throw InputError(fmt::format("--revision cannot be \"{}\". Name a branch, a tag or a commit.", options.revision));
  }
  return Repository(request, options).find();
}

std::vector<fs::path> cached_models(const HubOptions& options, const std::string& id) {
  const std::string name = "models--" + boost::algorithm::replace_first_copy(id, "/", "--");
  std::vector<fs::path> snapshots;
  std::error_code ignored;
  for (const fs::path& cache : {options.cache_dir, usual_cache()}) {
    for (const fs::path& repository : fs::directory_iterator(cache, ignored)) {
      if (id.empty() ? repository.filename().string().starts_with(name) : repository.filename() == name) {
        snapshots.insert(snapshots.end(), fs::directory_iterator(repository / "snapshots", ignored), {});
      }
    }
  }
  std::ranges::sort(snapshots);
  return snapshots;
}

HubFiles files_under(const fs::path& folder) {
  HubFiles names;
  std::error_code ignored;
  for (const fs::directory_entry& entry :
       fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied, ignored)) {
    if (is_file(entry.path())) {
      names.push_back(entry.path().lexically_relative(folder));
    }
  }
  std::ranges::sort(names);
  return names;
}

} // namespace dt::examples
