#include "examples/data/digest.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <set>

#include "base/files.h"
#include "dt/rehearsal.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kLargestReadWhole = 16 << 20;
constexpr std::int64_t kSamples = 128;
constexpr std::int64_t kSampleBytes = 16 << 10;

} // namespace

Digest digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string stamp_of(const fs::path& path) {
  struct stat status{};
  stat(path.c_str(), &status);
  // A copy can keep the time of the last write, but not that of the last change of status.
  return fmt::format("{} {}.{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

Digest digest_of_file(const fs::path& path) {
  if (rehearsing()) {
    return digest_of(path.string());
  }
  const InputFile file(path);
  if (file.size() <= kLargestReadWhole) {
    return digest_of(file.read(0, file.size()));
  }
  std::string known = stamp_of(path);
  for (std::int64_t i = 0; i < kSamples; ++i) {
    known += file.read((file.size() - kSampleBytes) * i / (kSamples - 1), kSampleBytes);
  }
  return digest_of(known);
}

Digest digest_of_folder(const fs::path& folder) {
  std::string listing;
  for (const fs::path& path : std::set<fs::path>(fs::directory_iterator(folder), fs::directory_iterator())) {
    if (is_file(path)) {
      listing += path.filename().string() + '/' + digest_of_file(path);
    }
  }
  return digest_of(listing);
}

} // namespace dt::examples
