// Tells the formats apart, and reads what libvips does not tell of a file.

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/files.h"
#include "base/text.h"
#include "dt/errors.h"
#include "examples/images/stored.h"

namespace dt::examples {
namespace {

using namespace std::string_view_literals;

struct Format {
  std::string_view name;
  std::size_t offset;
  std::string_view signature;
  /// This is libvips' operation, or null if it has none. No other loader is ever called, so no file reaches the code
  /// for SVG, PDF or ImageMagick.
  const char* loader = nullptr;
  /// The decoder holds the whole image so many times over, at four samples a pixel.
  int copies = 0;
  /// This is dt's own reader, for a format that has no loader.
  StoredImage (*open)(std::string_view) = nullptr;
  /// Other files start so too, so only a file's name can say that it is meant as an image.
  bool ambiguous = false;
};

constexpr Format own(std::string_view name, std::string_view signature, decltype(Format::open) open) {
  return {.name = name, .offset = 0, .signature = signature, .open = open};
}

constexpr Format ambiguous(std::string_view name, std::size_t offset, std::string_view signature,
                           decltype(Format::open) open) {
  return {.name = name, .offset = offset, .signature = signature, .open = open, .ambiguous = true};
}

constexpr auto kFormats = std::to_array<Format>({{"PNG", 0, "\x89PNG\r\n\x1a\n", "pngload_source"},
                                                 {"JPEG", 0, "\xff\xd8\xff", "jpegload_source"},
                                                 {"WebP", 8, "WEBP", "webpload_source", 4},
                                                 {"GIF", 0, "GIF8", "gifload_source", 2},
                                                 own("BMP", "BM", open_bmp),
                                                 {"camera raw", 8, "CR\2\0"sv},
                                                 {"camera raw", 4, "ftypcrx "},
                                                 {"TIFF", 0, "II*\0"sv, "tiffload_source", 2},
                                                 {"TIFF", 0, "MM\0*"sv, "tiffload_source", 2},
                                                 {"TIFF", 0, "II+\0"sv, "tiffload_source", 2},
                                                 {"TIFF", 0, "MM\0+"sv, "tiffload_source", 2},
                                                 {"AVIF", 4, "ftypavi", "heifload_source", 3},
                                                 {"HEIC", 4, "ftyphe", "heifload_source", 3},
                                                 {"HEIF", 4, "ftypmif1", "heifload_source", 3},
                                                 {"HEIF", 4, "ftypmsf1", "heifload_source", 3},
                                                 {"JPEG XL", 0, "\xff\x0a", "jxlload_source", 6},
                                                 {"JPEG XL", 4, "JXL \r\n", "jxlload_source", 6},
                                                 {"JPEG 2000", 4, "jP  \r\n", "jp2kload_source", 6},
                                                 {"JPEG 2000", 0, "\xff\x4f\xff\x51", "jp2kload_source", 6},
                                                 {"PBM", 0, "P4\n", "ppmload_source", 1},
                                                 {"PGM", 0, "P5\n", "ppmload_source", 1},
                                                 {"PPM", 0, "P6\n", "ppmload_source", 1},
                                                 {"Photoshop", 0, "8BPS"},
                                                 {"OpenEXR", 0, "v/1\x01"},
                                                 own("QOI", "qoif", open_qoi),
                                                 own("DDS", "DDS |\0"sv, open_dds),
                                                 own("SGI", "\x01\xda", open_sgi),
                                                 ambiguous("ICO", 0, "\0\0\1\0"sv, open_ico),
                                                 ambiguous("DIB", 0, "(\0\0\0"sv, open_dib),
                                                 ambiguous("PCX", 0, "\n\5\1", open_pcx),
                                                 ambiguous("PCX", 0, "\n\2\1", open_pcx),
                                                 ambiguous("TGA", 1, "\1\1", open_tga),
                                                 ambiguous("TGA", 1, "\1\x09", open_tga),
                                                 ambiguous("TGA", 1, "\0\2"sv, open_tga),
                                                 ambiguous("TGA", 1, "\0\x0a"sv, open_tga),
                                                 ambiguous("TGA", 1, "\0\3"sv, open_tga),
                                                 ambiguous("TGA", 1, "\0\x0b"sv, open_tga)});

const Format* format_of(std::string_view bytes) {
  const auto* found = std::ranges::find_if(kFormats, [&](const Format& format) {
    return bytes.size() >= format.offset && bytes.substr(format.offset).starts_with(format.signature);
  });
  // Text may start with "BM" too, but has no zeros where a bitmap gives the size of its header.
  const bool text = bytes.starts_with("BM") && HeaderNumbers{bytes}.at(15, 3) != 0;
  return found == kFormats.end() || text ? nullptr : found;
}

[[noreturn]] void refuse_unknown(std::string_view bytes) {
  if (is_git_lfs_pointer(bytes)) {
    throw InputError("it is a Git LFS pointer, whose image `git lfs pull` fetches");
  }
  if (trimmed(bytes.substr(0, kSignatureBytes)).starts_with('<')) {
    throw InputError("it is a web page or an SVG drawing");
  }
  throw InputError(bytes.empty() ? "the file is empty" : "it is in no format that dt reads, such as PNG, JPEG or HEIC");
}

/// Gives a number from the first directory of a TIFF file or of EXIF data, or 0.
std::uint64_t tiff_tag(std::string_view tiff, std::uint64_t tag) {
  constexpr std::uint64_t kLongType = 4;
  constexpr std::uint64_t kEntryBytes = 12;
  const HeaderNumbers numbers{tiff, tiff.starts_with("MM")};
  const std::uint64_t directory = numbers.at(4, 4);
  for (std::uint64_t i = 0; numbers.at(2, 2) == '*' && i < numbers.at(directory, 2); ++i) {
    const std::uint64_t entry = directory + 2 + (i * kEntryBytes);
    if (numbers.at(entry, 2) == tag) {
      return numbers.at(entry + 8, numbers.at(entry + 2, 2) == kLongType ? 4 : 2);
    }
  }
  return 0;
}

/// Most raw files are TIFF files that start with a preview, which libvips would take for the image.
bool is_camera_raw(std::string_view tiff) {
  constexpr std::uint64_t kSubfileType = 254;
  constexpr std::uint64_t kDngVersion = 50706;
  return tiff_tag(tiff, kSubfileType) == 1 || tiff_tag(tiff, kDngVersion) != 0;
}

/// A PNG's EXIF data may follow its pixels, where libvips does not look.
std::uint64_t png_orientation(std::string_view png) {
  constexpr std::uint64_t kOrientation = 274;
  const std::string_view exif = png_chunk(png, "eXIf", "IEND");
  return tiff_tag(exif.substr(exif.starts_with("Exif\0\0"sv) ? 6 : 0), kOrientation);
}

/// Encoders write about ten scans. Each costs a pass over the image, however few bytes it has.
void limit_scans(std::string_view jpeg) {
  constexpr int kMostScans = 100;
  constexpr std::uint64_t kScan = 0xda;
  constexpr std::uint64_t kEnd = 0xd9;
  const HeaderNumbers numbers{jpeg, /*big_endian=*/true};
  int scans = 0;
  for (std::size_t at = 0; at < jpeg.size() && numbers.at(at + 1, 1) != kEnd; at = jpeg.find('\xff', at + 1)) {
    const std::uint64_t marker = numbers.at(at + 1, 1);
    if (marker == kScan && ++scans > kMostScans) {
      throw InputError(fmt::format("it has more than the limit of {} scans", kMostScans));
    }
    const bool has_length = marker >= 0xc0 && marker != 0xff && (marker < 0xd0 || marker > kEnd);
    at += has_length ? 1 + numbers.at(at + 2, 2) : 0;
  }
}

} // namespace

Size checked_size(std::uint64_t width, std::uint64_t height) {
  constexpr std::uint64_t kLongestSide = 65535;
  constexpr std::uint64_t kMostPixels = std::uint64_t{1} << 28;
  if (width == 0 || height == 0) {
    throw InputError("it has no pixels");
  }
  if (std::max(width, height) > kLongestSide || width * height > kMostPixels) {
    throw InputError(fmt::format(
        "at {} x {} pixels it is too large: the limits are 65535 a side and 268 million in all", width, height));
  }
  return {static_cast<int>(width), static_cast<int>(height)};
}

bool starts_like_an_image(std::string_view bytes) {
  const Format* format = format_of(bytes);
  return format != nullptr && !format->ambiguous;
}

StoredImage open_stored(std::string_view bytes) {
  const Format* format = format_of(bytes);
  if (format == nullptr) {
    refuse_unknown(bytes);
  }
  if (format->open != nullptr) {
    return format->open(bytes);
  }
  if (format->loader == nullptr || is_camera_raw(bytes)) {
    throw InputError(fmt::format("it is {}, which must be exported as JPEG or PNG first",
                                 format->loader == nullptr ? format->name : "camera raw"));
  }
  StoredImage stored = open_with_vips(bytes, format->loader, format->name);
  if (format->name == "PNG") {
    stored.orientation = png_orientation(bytes);
    stored.space = png_colour_space(bytes, !stored.profile.empty());
  } else if (format->loader == "heifload_source"sv && stored.profile.empty()) {
    stored.space = heif_colour_space(bytes);
  } else if (format->name == "JPEG" && stored.scratch_bytes > 0) {
    limit_scans(bytes);
  }
  stored.scratch_bytes += format->copies * (stored.wide ? 8 : 4);
  return stored;
}

} // namespace dt::examples
