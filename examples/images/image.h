#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace dt::examples {

struct Size {
  int width = 0;
  int height = 0;

  auto operator<=>(const Size&) const = default;
};

/// The pixels are 8-bit RGB, row by row.
struct Image {
  static constexpr int kChannels = 3;

  int width = 0;
  int height = 0;
  std::vector<std::uint8_t> pixels;

  Image() = default;
  Image(int columns, int rows, std::uint8_t grey = 0)
      : width(columns), height(rows), pixels(static_cast<std::size_t>(columns) * rows * kChannels, grey) {}

  [[nodiscard]] Size size() const { return {width, height}; }
  [[nodiscard]] std::uint8_t* at(int x, int y) { return pixels.data() + offset(x, y); }
  [[nodiscard]] const std::uint8_t* at(int x, int y) const { return pixels.data() + offset(x, y); }

 private:
  [[nodiscard]] std::size_t offset(int x, int y) const {
    return ((static_cast<std::size_t>(y) * width) + x) * kChannels;
  }
};

/// This says what is taken from a file. All but Colour give a grey image.
enum class Content : std::uint8_t {
  /// This is what a viewer shows: the colours in sRGB, blended onto a background where they are transparent.
  Colour,
  /// This is Pillow's mode "L", times the opacity: white counts, and black or transparent does not.
  Mask,
  /// This is the opacity alone, and white where the file has none.
  Alpha,
};

/// Holds red, green and blue.
using Colour = std::array<std::uint8_t, Image::kChannels>;
inline constexpr Colour kWhite = {255, 255, 255};

struct StoredImage;

/// Reads an image of any format, which its content tells. Everything throws InputError with the file's name.
class ImageFile {
 public:
  /// Reads the headers alone. `bytes` must outlive it.
  ImageFile(std::string_view bytes, std::string name);

  /// Gives the size of the upright image.
  [[nodiscard]] Size size() const;
  /// Gives the most memory that decode() takes.
  [[nodiscard]] std::int64_t decoding_bytes() const;
  /// Gives the upright image, or an animation's first frame.
  [[nodiscard]] Image decode(Content content = Content::Colour, Colour background = kWhite) &&;

 private:
  std::string name_;
  std::shared_ptr<const StoredImage> stored_;
};

/// Says whether a file's first kSignatureBytes are those of an image, in a format that is decoded or in another.
[[nodiscard]] bool starts_like_an_image(std::string_view bytes);
constexpr std::size_t kSignatureBytes = 32;

[[nodiscard]] std::string encode_png(const Image& image);
/// Encodes at Pillow's default quality.
[[nodiscard]] std::string encode_jpeg(const Image& image);

} // namespace dt::examples
