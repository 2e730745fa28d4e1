#pragma once

// ImageFile reads every format through these. Each throws InputError with the cause alone.

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "examples/images/image.h"

namespace dt::examples {

/// Describes the pixels as a file stores them, and gives them row by row.
struct StoredImage {
  Size size;
  /// A pixel has 1 sample of grey, 3 of RGB or 4 of CMYK. If it has further samples, the first of them is its opacity.
  int colours = 3;
  int samples = 3;
  /// A sample takes two bytes if this is set, and otherwise one.
  bool wide = false;
  /// This is EXIF's number, from 1 for upright to 8.
  std::uint64_t orientation = 1;
  /// The ICC profile may be empty. It lives as long as `row`.
  std::string_view profile;
  /// The decoder holds so many bytes for each pixel while it works.
  int scratch_bytes = 0;
  /// Each row may be asked for once, from the top down, and is valid until the next call.
  std::function<const std::uint8_t*(int y)> row;
};

/// Each reads headers only. `bytes` must outlive the result.
[[nodiscard]] StoredImage open_stored(std::string_view bytes);
[[nodiscard]] StoredImage open_bmp(std::string_view bytes);
[[nodiscard]] StoredImage open_with_vips(std::string_view bytes, const char* loader, std::string_view format);

/// Refuses a size past the limits, before memory is taken for it.
[[nodiscard]] Size checked_size(std::uint64_t width, std::uint64_t height);

/// Converts a stored row to sRGB, into the first three of each pixel's four bytes.
using ProfileTransform = std::function<void(const std::uint8_t* row, std::uint8_t* rgba)>;

/// Gives nothing if the profile is sRGB's, and also if it is absent, damaged or for other samples than the image has,
/// since viewers then take the image for sRGB.
[[nodiscard]] ProfileTransform transform_to_srgb(const StoredImage& stored);

/// Reads whole numbers from a header. One that lies past the end is 0.
struct HeaderNumbers {
  std::string_view bytes;
  bool big_endian = false;

  [[nodiscard]] std::uint64_t at(std::uint64_t offset, std::uint64_t length) const {
    std::uint64_t value = 0;
    for (std::uint64_t i = 0; i < length && offset + length <= bytes.size(); ++i) {
      value = (value << 8) | static_cast<std::uint8_t>(bytes[offset + (big_endian ? i : length - 1 - i)]);
    }
    return value;
  }
};

} // namespace dt::examples
