#pragma once

// ImageFile reads every format through these. Each throws InputError with the cause alone.

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "examples/images/image.h"

namespace dt::examples {

/// Holds CIE's x and y of white, red, green and blue.
using Chromaticities = std::array<double, 8>;

/// This says how a level becomes light. The last two are those of HDR.
enum class Curve : std::uint8_t { Srgb, Power, Pq, Hlg };

/// The defaults are sRGB.
struct ColourSpace {
  Chromaticities chromaticities = {0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06};
  Curve curve = Curve::Srgb;
  /// This is the exponent of Curve::Power.
  double gamma = 0;

  auto operator<=>(const ColourSpace&) const = default;
};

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
  /// This is what the file states by numbers. If it is set, it takes the place of the profile.
  std::optional<ColourSpace> space;
  /// The decoder holds so many bytes for each pixel while it works.
  int scratch_bytes = 0;
  /// Each row may be asked for once, from the top down, and is valid until the next call.
  std::function<const std::uint8_t*(int y)> row;
};

/// Each reads headers only. `bytes` must outlive the result.
[[nodiscard]] StoredImage open_stored(std::string_view bytes);
[[nodiscard]] StoredImage open_bmp(std::string_view bytes);
[[nodiscard]] StoredImage open_dib(std::string_view bytes);
[[nodiscard]] StoredImage open_ico(std::string_view bytes);
[[nodiscard]] StoredImage open_tga(std::string_view bytes);
[[nodiscard]] StoredImage open_pcx(std::string_view bytes);
[[nodiscard]] StoredImage open_sgi(std::string_view bytes);
[[nodiscard]] StoredImage open_qoi(std::string_view bytes);
[[nodiscard]] StoredImage open_dds(std::string_view bytes);
[[nodiscard]] StoredImage open_with_vips(std::string_view bytes, const char* loader, std::string_view format);

/// There is a mask each for red, green, blue and alpha.
using ChannelMasks = std::array<std::uint64_t, 4>;

/// Gives the four levels of a packed pixel, which is opaque if alpha has no mask.
[[nodiscard]] std::array<std::uint8_t, 4> unpack_channels(std::uint64_t pixel, const ChannelMasks& masks);

/// Gives the contents of the first chunk of a type, if it comes before the first of the type `before`.
[[nodiscard]] std::string_view png_chunk(std::string_view png, std::string_view type, std::string_view before);

/// Keeps to PNG's order: cICP counts before a profile, and cHRM and gAMA only if nothing else describes the colours.
[[nodiscard]] std::optional<ColourSpace> png_colour_space(std::string_view png, bool has_profile);
/// Reads the nclx of a HEIC or AVIF file's primary image.
[[nodiscard]] std::optional<ColourSpace> heif_colour_space(std::string_view heif);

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
    for (std::uint64_t i = 0; i < length && offset <= bytes.size() && length <= bytes.size() - offset; ++i) {
      value = (value << 8) | static_cast<std::uint8_t>(bytes[offset + (big_endian ? i : length - 1 - i)]);
    }
    return value;
  }
};

} // namespace dt::examples
