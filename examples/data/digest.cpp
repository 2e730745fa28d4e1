#include "examples/data/digest.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <fstream>
#include <set>

#include "dt/rehearsal.h"
#include "examples/support/files.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr std::streamoff kLargestReadWhole = 16 << 20;
constexpr std::streamoff kSamples = 128;
constexpr std::streamoff kSampleBytes = 16 << 10;

} // namespace

Digest digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

Digest digest_of_file(const fs::path& path) {
  if (rehearsing()) {
    return digest_of(path.string());
  }
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || status.st_size <= kLargestReadWhole) {
    return digest_of(read_file(path));
  }
  std::string samples(kSamples * kSampleBytes, '\0');
  std::ifstream file(path, std::ios::binary);
  for (std::streamoff i = 0; i < kSamples; ++i) {
    file.seekg((status.st_size - kSampleBytes) * i / (kSamples - 1)).read(&samples[i * kSampleBytes], kSampleBytes);
  }
  // A copy can keep the time of the last write, but not that of the last change of status.
  return digest_of(fmt::format("{} {}.{} {}.{} {}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                               status.st_ctim.tv_sec, status.st_ctim.tv_nsec, samples));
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
