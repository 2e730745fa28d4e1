#include "examples/data/names.h"

#include <unicode/normalizer2.h>
#include <unicode/unistr.h>

#include <algorithm>
#include <array>

#include "base/files.h"
#include "base/text.h"

namespace dt::examples {

namespace fs = std::filesystem;

std::string folded(std::string_view name) {
  const bool ascii = std::ranges::all_of(name, [](char c) { return static_cast<unsigned char>(c) < 0x80; });
  UErrorCode status = U_ZERO_ERROR;
  const icu::Normalizer2* decomposed = ascii ? nullptr : icu::Normalizer2::getNFKDInstance(status);
  if (decomposed == nullptr || !is_utf8(name)) {
    return lower_case(name);
  }
  std::string result;
  return decomposed->normalize(icu::UnicodeString::fromUTF8(std::string(name)).foldCase(), status).toUTF8String(result);
}

std::string folded_column(std::string_view name) {
  std::string key(trimmed(folded(name)));
  std::ranges::replace(key, ' ', '_');
  return key;
}

std::string extension_of(const fs::path& path) {
  return lower_case(path.extension().string());
}

bool has_image_extension(const fs::path& path) {
  constexpr auto kExtensions = std::to_array<std::string_view>(
      {".png",  ".jpg",  ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff",
       ".heic", ".heif", ".avif", ".jxl", ".jp2",  ".j2k",  ".hif", ".mpo", ".ppm", ".pgm",
       ".pbm",  ".dng",  ".dib",  ".ico", ".tga",  ".pcx",  ".sgi", ".qoi", ".dds"});
  return std::ranges::find(kExtensions, extension_of(path)) != kExtensions.end();
}

bool is_parquet(const fs::path& path) {
  return extension_of(path) == ".parquet";
}

bool is_table(const fs::path& path) {
  const std::string extension = extension_of(path);
  return extension == ".parquet" || extension == ".jsonl" || extension == ".csv" || extension == ".tsv";
}

bool is_litter(std::string_view name) {
  const std::string lower = lower_case(name);
  return name.starts_with('.') || lower == "thumbs.db" || lower == "desktop.ini" || name == "__MACOSX" ||
         name == "@eaDir" || name.ends_with(":Zone.Identifier");
}

std::optional<fs::path> FileFinder::exact(const fs::path& root, const std::string& written) {
  fs::path path = root / written;
  return written.find('\0') == std::string::npos && is_file(path) ? std::optional(std::move(path)) : std::nullopt;
}

std::optional<fs::path> FileFinder::loose(const fs::path& root, const std::string& written) {
  constexpr std::size_t kLongestPath = 4096;
  if (written.size() > kLongestPath || written.find('\0') != std::string::npos) {
    return std::nullopt;
  }
  std::string slashed(trimmed(written));
  std::ranges::replace(slashed, '\\', '/');
  fs::path path = root;
  for (const fs::path& part : fs::path(slashed)) {
    if (std::error_code ignored; fs::exists(path / part, ignored)) {
      path /= part;
      continue;
    }
    const Listing& listing = listing_of(path);
    const auto found = listing.find(folded(part.string()));
    if (found == listing.end() || found->second.empty()) {
      return std::nullopt;
    }
    path /= found->second;
  }
  return is_file(path) ? std::optional(path) : std::nullopt;
}

const FileFinder::Listing& FileFinder::listing_of(const fs::path& folder) {
  const auto [listing, is_new] = listings_.try_emplace(folder);
  std::error_code unreadable;
  for (auto entry = is_new ? fs::directory_iterator(folder.empty() ? "." : folder, unreadable)
                           : fs::directory_iterator();
       entry != fs::directory_iterator(); entry.increment(unreadable)) {
    const std::string name = entry->path().filename().string();
    if (const auto [known, added] = listing->second.try_emplace(folded(name), name); !added) {
      known->second.clear();
    }
  }
  return listing->second;
}

} // namespace dt::examples
