#include "examples/images/image.h"

#include <algorithm>

#include "dt/errors.h"
#include "examples/images/codecs.h"

namespace dt::examples {
namespace {

using namespace std::string_view_literals;

constexpr std::uint64_t kUpright = 1;

/// The orientation tag of the first TIFF directory. Damaged EXIF data leaves the picture as it is stored.
std::uint64_t orientation_of(std::string_view exif) {
  constexpr std::uint64_t kOrientationTag = 0x0112;
  constexpr std::uint64_t kLongType = 4;
  constexpr std::uint64_t kEntryBytes = 12;
  if (exif.starts_with("Exif\0\0"sv)) {
    exif.remove_prefix(6);
  }
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) {
    return kUpright;
  }
  const auto number = [&](std::uint64_t offset, std::uint64_t bytes) {
    std::uint64_t value = 0;
    for (std::uint64_t i = 0; i < bytes && offset + bytes <= exif.size(); ++i) {
      value = (value << 8) | static_cast<std::uint8_t>(exif[offset + (big_endian ? i : bytes - 1 - i)]);
    }
    return value;
  };
  const std::uint64_t directory = number(4, 4);
  for (std::uint64_t i = 0; i < number(directory, 2); ++i) {
    const std::uint64_t entry = directory + 2 + (i * kEntryBytes);
    if (number(entry, 2) == kOrientationTag) {
      return number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
    }
  }
  return kUpright;
}

Image turn_upright(Image stored, std::uint64_t orientation) {
  if (orientation <= kUpright || orientation > 8) {
    return stored;
  }
  const bool transposed = orientation >= 5;
  const bool mirrored_x = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  const bool mirrored_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image upright = transposed ? Image(stored.height, stored.width) : Image(stored.width, stored.height);
  for (int y = 0; y < stored.height; ++y) {
    for (int x = 0; x < stored.width; ++x) {
      const int across = mirrored_x ? stored.width - 1 - x : x;
      const int down = mirrored_y ? stored.height - 1 - y : y;
      std::copy_n(stored.at(x, y), Image::kChannels, transposed ? upright.at(down, across) : upright.at(across, down));
    }
  }
  return upright;
}

codecs::Decoded decode_by_content(std::string_view bytes) {
  if (bytes.starts_with("\x89PNG\r\n\x1a\n")) {
    return codecs::decode_png(bytes);
  }
  if (bytes.starts_with("\xff\xd8\xff")) {
    return codecs::decode_jpeg(bytes);
  }
  if (bytes.starts_with("RIFF") && bytes.size() >= 12 && bytes.substr(8, 4) == "WEBP") {
    return codecs::decode_webp(bytes);
  }
  if (bytes.starts_with("version https://git-lfs")) {
    throw InputError("it is a Git LFS pointer, whose picture `git lfs pull` fetches");
  }
  throw InputError(bytes.empty() ? "the file is empty" : "it is not a PNG, JPEG or WebP file");
}

} // namespace

void codecs::check_size(std::uint64_t width, std::uint64_t height) {
  constexpr std::uint64_t kMostPixels = std::uint64_t{1} << 28;
  if (width * height > kMostPixels) {
    throw InputError("at " + std::to_string(width) + " x " + std::to_string(height) + " pixels it is too large");
  }
}

Image decode_image(std::string_view bytes, const std::filesystem::path& origin, Content /*content*/) {
  try {
    auto [image, exif] = decode_by_content(bytes);
    return turn_upright(std::move(image), orientation_of(exif));
  } catch (const InputError& error) {
    throw InputError("cannot decode the image " + origin.string() + ": " + error.what() +
                     ". Replace it, or leave it out.");
  }
}

} // namespace dt::examples
