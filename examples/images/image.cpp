#include "examples/images/image.h"

#include <algorithm>
#include <array>

#include "base/files.h"
#include "base/text.h"
#include "dt/errors.h"
#include "examples/images/codecs.h"

namespace dt::examples {
namespace {

using namespace std::string_view_literals;

constexpr std::uint64_t kUpright = 1;

struct Format {
  std::string_view name;
  std::size_t offset;
  std::string_view signature;
  /// It is null for a format that is only named.
  codecs::Decoded (*decode)(std::string_view, codecs::Want) = nullptr;
};

constexpr auto kFormats = std::to_array<Format>({{"PNG", 0, "\x89PNG\r\n\x1a\n", codecs::decode_png},
                                                 {"JPEG", 0, "\xff\xd8\xff", codecs::decode_jpeg},
                                                 {"WebP", 8, "WEBP", codecs::decode_webp},
                                                 {"BMP", 0, "BM", codecs::decode_bmp},
                                                 {"GIF", 0, "GIF8"},
                                                 {"TIFF or camera raw", 0, "II*\0"sv},
                                                 {"TIFF or camera raw", 0, "MM\0*"sv},
                                                 {"camera raw", 4, "ftypcrx "},
                                                 {"AVIF", 4, "ftypavi"},
                                                 {"HEIC", 4, "ftyphe"},
                                                 {"HEIC or AVIF", 4, "ftypmif1"},
                                                 {"JPEG XL", 0, "\xff\x0a"},
                                                 {"JPEG XL", 4, "JXL \r\n"},
                                                 {"JPEG 2000", 4, "jP  \r\n"},
                                                 {"Photoshop", 0, "8BPS"},
                                                 {"OpenEXR", 0, "v/1\x01"}});

const Format* format_of(std::string_view bytes) {
  const auto* found = std::ranges::find_if(kFormats, [&](const Format& format) {
    return bytes.size() >= format.offset && bytes.substr(format.offset).starts_with(format.signature);
  });
  // Text may start with "BM" too, but has no zeros where a bitmap gives the size of its header.
  const bool text = bytes.starts_with("BM") && codecs::Numbers{bytes}.at(15, 3) != 0;
  return found == kFormats.end() || text ? nullptr : found;
}

/// Gives the orientation tag of the first TIFF directory. Damaged EXIF data leaves the image as it is stored.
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
  const codecs::Numbers numbers{exif, big_endian};
  const std::uint64_t directory = numbers.at(4, 4);
  for (std::uint64_t i = 0; i < numbers.at(directory, 2); ++i) {
    const std::uint64_t entry = directory + 2 + (i * kEntryBytes);
    if (numbers.at(entry, 2) == kOrientationTag) {
      return numbers.at(entry + 8, numbers.at(entry + 2, 2) == kLongType ? 4 : 2);
    }
  }
  return kUpright;
}

bool is_transposed(std::uint64_t orientation) {
  return orientation >= 5 && orientation <= 8;
}

Image turn_upright(Image stored, std::uint64_t orientation) {
  if (orientation <= kUpright || orientation > 8) {
    return stored;
  }
  const bool transposed = is_transposed(orientation);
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

codecs::Decoded decode_by_content(std::string_view bytes, codecs::Want want) {
  if (const Format* format = format_of(bytes)) {
    if (format->decode == nullptr) {
      throw InputError("it is " + std::string(format->name) + ", and dt reads only PNG, JPEG, WebP and BMP");
    }
    return format->decode(bytes, want);
  }
  if (is_git_lfs_pointer(bytes)) {
    throw InputError("it is a Git LFS pointer, whose image `git lfs pull` fetches");
  }
  if (trimmed(bytes.substr(0, kSignatureBytes)).starts_with('<')) {
    throw InputError("it is a web page or an SVG drawing, not a PNG, JPEG, WebP or BMP file");
  }
  throw InputError(bytes.empty() ? "the file is empty" : "it is not a PNG, JPEG, WebP or BMP file");
}

codecs::Decoded decode_named(std::string_view bytes, const std::filesystem::path& origin, codecs::Want want) {
  try {
    return decode_by_content(bytes, want);
  } catch (const InputError& error) {
    throw InputError("cannot decode the image " + printable(origin.string()) + ": " + error.what() +
                     ". Replace it, or leave it out.");
  }
}

void make_grey(codecs::Decoded& decoded, Content content) {
  std::uint8_t* pixel = decoded.image.pixels.data();
  for (std::size_t i = 0; i < decoded.image.pixels.size() / Image::kChannels; ++i, pixel += Image::kChannels) {
    // This is the luma of ITU-R 601, in Pillow's fixed point.
    const int luma = ((pixel[0] * 19595) + (pixel[1] * 38470) + (pixel[2] * 7471) + 0x8000) >> 16;
    const int opacity = decoded.alpha.empty() ? 255 : decoded.alpha[i];
    std::fill_n(pixel, Image::kChannels, content == Content::Alpha ? opacity : ((luma * opacity) + 127) / 255);
  }
}

} // namespace

void codecs::Decoded::allocate(bool with_alpha) {
  image = Image(size.width, size.height);
  alpha.resize(with_alpha ? image.pixels.size() / Image::kChannels : 0);
}

void codecs::Decoded::set_row(int y, const std::uint8_t* rgba) {
  for (int x = 0; x < size.width; ++x, rgba += 4) {
    std::copy_n(rgba, Image::kChannels, image.at(x, y));
    if (!alpha.empty()) {
      alpha[(static_cast<std::size_t>(y) * size.width) + x] = rgba[3];
    }
  }
}

Size codecs::checked_size(std::uint64_t width, std::uint64_t height) {
  constexpr std::uint64_t kLongestSide = 65535;
  constexpr std::uint64_t kMostPixels = std::uint64_t{1} << 28;
  if (width == 0 || height == 0) {
    throw InputError("it has no pixels");
  }
  if (std::max(width, height) > kLongestSide || width * height > kMostPixels) {
    throw InputError("at " + std::to_string(width) + " x " + std::to_string(height) +
                     " pixels it is too large: the limits are 65535 a side and 268 million in all");
  }
  return {static_cast<int>(width), static_cast<int>(height)};
}

bool starts_like_an_image(std::string_view bytes) {
  return format_of(bytes) != nullptr;
}

Image decode_image(std::string_view bytes, const std::filesystem::path& origin, Content content) {
  const bool colour = content == Content::Colour;
  codecs::Decoded decoded = decode_named(bytes, origin, colour ? codecs::Want::Colour : codecs::Want::ColourAndAlpha);
  if (!colour) {
    make_grey(decoded, content);
  }
  return turn_upright(std::move(decoded.image), orientation_of(decoded.exif));
}

std::int64_t decoding_bytes(std::string_view bytes, const std::filesystem::path& origin, Content content) {
  constexpr int kAlphaBytes = 5; // The opacity is kept by itself, and is decoded as a part of whole pixels.
  const codecs::Decoded header = decode_named(bytes, origin, codecs::Want::Header);
  const int copies = orientation_of(header.exif) > kUpright ? 2 : 1;
  const int each = (copies * Image::kChannels) + (content == Content::Colour ? 0 : kAlphaBytes) + header.scratch_bytes;
  return std::int64_t{each} * header.size.width * header.size.height;
}

Size image_size(std::string_view bytes, const std::filesystem::path& origin) {
  const codecs::Decoded header = decode_named(bytes, origin, codecs::Want::Header);
  return is_transposed(orientation_of(header.exif)) ? Size{header.size.height, header.size.width} : header.size;
}

} // namespace dt::examples
