#include "runtime/checkpoint/staging.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iostream>
#include <system_error>
#include <utility>

#include "base/files.h"
#include "runtime/checkpoint/manifest.h"

namespace dt::runtime::checkpoint {
namespace {

namespace fs = std::filesystem;

/// Absolute, since the program may change its directory meanwhile, and with a name as its last part.
fs::path plain(const fs::path& folder) {
  fs::path path = fs::absolute(folder);
  while (path.has_relative_path() && (path.filename().empty() || path.filename() == ".")) {
    path = path.parent_path();
  }
  return path;
}

/// Makes the names in a folder outlast a loss of power.
void sync_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) {
    return; // A folder may be writable without being readable.
  }
  const int code = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  if (code != 0 && code != EINVAL && code != ENOTSUP) { // Some file systems have nothing to flush.
    throw std::system_error(code, std::generic_category(), "cannot write " + folder.string());
  }
}

template <typename Predicate>
void remove_entries(const fs::path& folder, Predicate is_stale) {
  std::error_code ignored;
  const std::vector<fs::path> entries(fs::directory_iterator(folder, ignored), fs::directory_iterator{});
  for (const fs::path& entry : entries) {
    if (is_stale(entry.filename().string())) {
      fs::remove_all(entry, ignored);
    }
  }
}

bool contains(const fs::path& outer, const fs::path& inner) {
  const fs::path top = fs::weakly_canonical(outer);
  return std::ranges::mismatch(top, fs::weakly_canonical(inner)).in1 == top.end();
}

} // namespace

Staging::Staging(const fs::path& folder, std::string token) : folder_(plain(folder)), token_(std::move(token)) {}

fs::path Staging::hidden_name(const fs::path& folder) const {
  return fmt::format(".{}.partial-{}", folder.filename().string(), token_);
}

void Staging::create() {
  // A folder that exists may be a mount point, into which nothing can be renamed from outside.
  const fs::path parent = fs::exists(folder_) ? folder_ : folder_.parent_path();
  const std::string name = hidden_name(folder_);
  path_ = parent / name;
  fs::create_directories(parent);
  keeper_ = fs::create_directory(path_);
  if (keeper_) {
    const std::string stem = name.substr(0, name.size() - token_.size());
    remove_entries(parent, [&](const std::string& other) { return other.starts_with(stem) && other != name; });
  }
}

void Staging::complete(const std::string& manifest, int ranks) {
  OutputFile file(path_ / kManifestName);
  file.write(0, std::ssize(manifest), manifest.data());
  file.close();
  file.publish();
  in_place_ = fs::exists(folder_);
  for (int rank = 0; in_place_ && rank < ranks; ++rank) {
    if (const std::string name = shard_name(token_, rank); fs::exists(path_ / name)) {
      fs::rename(path_ / name, moved_.emplace_back(folder_ / name));
    }
  }
  sync_folder(in_place_ ? folder_ : path_);
}

void Staging::publish() {
  if (!keeper_) {
    return;
  }
  if (in_place_) {
    moved_.clear(); // Even if this rename fails, another keeper's manifest may name them.
    fs::rename(path_ / kManifestName, folder_ / kManifestName);
    sync_folder(folder_);
  } else {
    fs::rename(path_, folder_);
    renamed_ = true;
    sync_folder(folder_.parent_path());
  }
}

void Staging::settle(const std::vector<fs::path>& replaced) {
  if (!keeper_) {
    return;
  }
  renamed_ = false;
  discard();
  remove_entries(
      folder_, [&](const std::string& name) { return is_shard_name(name) && name.find(token_) == std::string::npos; });
  for (const fs::path& old : replaced) {
    try {
      remove_checkpoint(plain(old));
    } catch (const fs::filesystem_error& error) {
      std::cerr << fmt::format("dt: cannot remove the old checkpoint {}: {}.\n", old.string(), error.code().message());
    }
  }
}

// It loses its name first, so that a crash leaves no half of a checkpoint under a checkpoint's name.
void Staging::remove_checkpoint(const fs::path& old) const {
  if (fs::exists(old / kManifestName) && !contains(old, folder_)) {
    const fs::path hidden = old.parent_path() / hidden_name(old);
    fs::rename(old, hidden);
    fs::remove_all(hidden);
  }
}

void Staging::discard() noexcept {
  if (!std::exchange(keeper_, false)) {
    return;
  }
  std::error_code ignored;
  if (renamed_) {
    fs::rename(folder_, path_, ignored);
  }
  for (const fs::path& shard : moved_) {
    fs::remove(shard, ignored);
  }
  fs::remove_all(path_, ignored);
}

} // namespace dt::runtime::checkpoint
