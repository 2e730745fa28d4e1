#include "examples/data/digest.h"

#include <fmt/format.h>
#include <sys/stat.h>
#include <xxhash.h>

namespace dt::examples {
namespace {

constexpr std::int64_t kLargestReadWhole = 16 << 20;
constexpr std::int64_t kSamples = 128;
constexpr std::int64_t kSampleBytes = 16 << 10;

// A copy can keep the time of the last write, but not that of the last change of status.
std::string stamp_from(const struct stat& status) {
  return fmt::format("{} {}.{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec,
                     status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

} // namespace

Digest digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string stamp_of(const std::filesystem::path& path) {
  struct stat status{};
  stat(path.c_str(), &status);
  return stamp_from(status);
}

Digest digest_of_file(const InputFile& file) {
  struct stat status{};
  fstat(file.descriptor(), &status);
  if (status.st_size <= kLargestReadWhole) {
    return digest_of(file.read(0, status.st_size));
  }
  std::string known = stamp_from(status);
  for (std::int64_t i = 0; i < kSamples; ++i) {
    known += file.read((status.st_size - kSampleBytes) * i / (kSamples - 1), kSampleBytes);
  }
  return digest_of(known);
}

} // namespace dt::examples
