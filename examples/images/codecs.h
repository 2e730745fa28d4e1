#pragma once

#include <csetjmp>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "examples/images/image.h"

// This is what decode_image needs of each format. A decoder throws InputError with the cause alone.
namespace dt::examples::codecs {

enum class Want : std::uint8_t { Header, Colour, ColourAndAlpha };

struct Decoded {
  /// As it is stored.
  Size size;
  std::string exif;
  Image image;
  /// It has a byte for each pixel, if alpha was wanted and the file has it.
  std::vector<std::uint8_t> alpha;
  /// The decoder needs so many bytes for each pixel beside those two. The header tells this.
  int scratch_bytes = 0;

  /// Takes the memory for `size`.
  void allocate(bool with_alpha);
  /// Fills row `y` from pixels of four bytes: red, green, blue and alpha.
  void set_row(int y, const std::uint8_t* rgba);
};

[[nodiscard]] Decoded decode_png(std::string_view bytes, Want want);
[[nodiscard]] Decoded decode_jpeg(std::string_view bytes, Want want);
[[nodiscard]] Decoded decode_webp(std::string_view bytes, Want want);
[[nodiscard]] Decoded decode_bmp(std::string_view bytes, Want want);

/// Refuses a size past the limits, before memory is taken for it.
[[nodiscard]] Size checked_size(std::uint64_t width, std::uint64_t height);

/// Reads whole numbers from a header. One that lies past the end is 0.
struct Numbers {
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

/// Runs calls into a C library that reports an error by jumping to `target`, and says whether they all returned. The
/// jump skips destructors, so `calls` must have no local that needs one.
template <typename Calls>
[[nodiscard]] bool completes(std::jmp_buf& target, const Calls& calls) {
  if (setjmp(target) != 0) { // NOLINT(cert-err52-cpp,modernize-avoid-setjmp-longjmp): libpng and libjpeg require it.
    return false;
  }
  calls();
  return true;
}

} // namespace dt::examples::codecs
