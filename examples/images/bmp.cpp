// libvips reads BMP only through ImageMagick, which dt keeps away from its users' files.

#include <array>
#include <bit>
#include <cstdlib>

#include "dt/errors.h"
#include "examples/images/stored.h"

namespace dt::examples {
namespace {

constexpr std::uint64_t kFileHeaderBytes = 14;
constexpr std::uint64_t kOldHeaderBytes = 12; // OS/2's header has 16-bit sizes, and palette entries of three bytes.
constexpr std::uint64_t kPlain = 0;
constexpr std::uint64_t kBitFields = 3;

/// There is a mask each for red, green, blue and alpha.
using Masks = std::array<std::uint64_t, 4>;

struct Layout {
  Size size;
  bool top_down = false;
  std::uint64_t bits = 0;
  std::uint64_t pixels = 0;
  std::uint64_t row_bytes = 0;
  std::uint64_t palette = 0;
  std::uint64_t entry_bytes = 0;
  Masks masks{0xff0000, 0xff00, 0xff, 0};
};

Layout layout_of(const HeaderNumbers& numbers) {
  const std::uint64_t header = numbers.at(kFileHeaderBytes, 4);
  const bool old = header == kOldHeaderBytes;
  if (header < kOldHeaderBytes || (!old && header < 40) || numbers.bytes.size() < kFileHeaderBytes + header) {
    throw InputError("the BMP header is damaged or cut short");
  }
  const std::int64_t height = static_cast<std::int32_t>(old ? numbers.at(20, 2) : numbers.at(22, 4));
  Layout layout{.size = checked_size(numbers.at(18, old ? 2 : 4), std::abs(height)),
                .top_down = height < 0,
                .bits = numbers.at(old ? 24 : 28, 2),
                .pixels = numbers.at(10, 4),
                .palette = kFileHeaderBytes + header,
                .entry_bytes = old ? 3U : 4U};
  const std::uint64_t compression = old ? kPlain : numbers.at(30, 4);
  const bool known_depth = layout.bits == 24 || (std::has_single_bit(layout.bits) && layout.bits <= 32);
  if (compression == kBitFields && known_depth && layout.bits >= 16) {
    layout.masks = {numbers.at(54, 4), numbers.at(58, 4), numbers.at(62, 4), header >= 56 ? numbers.at(66, 4) : 0};
  } else if (compression != kPlain || !known_depth) {
    throw InputError("it is a BMP of a compressed or rare kind, which dt does not read");
  } else if (layout.bits == 16) {
    layout.masks = {0x7c00, 0x3e0, 0x1f, 0};
  }
  const std::uint64_t row_bits = layout.bits * layout.size.width;
  layout.row_bytes = (row_bits + 31) / 32 * 4;
  // Some writers leave out the last row's padding.
  const std::uint64_t end = layout.pixels + (layout.row_bytes * (layout.size.height - 1)) + ((row_bits + 7) / 8);
  if (layout.pixels < layout.palette || end > numbers.bytes.size()) {
    throw InputError("the BMP data is damaged or cut short");
  }
  return layout;
}

std::uint64_t pixel_at(const HeaderNumbers& numbers, const Layout& layout, std::uint64_t row, std::uint64_t x) {
  const std::uint64_t bit = x * layout.bits;
  if (layout.bits > 8) {
    return numbers.at(row + (bit / 8), layout.bits / 8);
  }
  const std::uint64_t index = (numbers.at(row + (bit / 8), 1) >> (8 - layout.bits - (bit % 8))) % (1U << layout.bits);
  const std::uint64_t entry = layout.palette + (index * layout.entry_bytes);
  return entry < layout.pixels ? numbers.at(entry, 3) : 0;
}

} // namespace

StoredImage open_bmp(std::string_view bytes) {
  const HeaderNumbers numbers{bytes};
  const Layout layout = layout_of(numbers);
  const auto row = [=, rgba = std::vector<std::uint8_t>(std::size_t{4} * layout.size.width)](int y) mutable {
    const std::uint64_t start = layout.pixels + ((layout.top_down ? y : layout.size.height - 1 - y) * layout.row_bytes);
    auto* level = rgba.data();
    for (int x = 0; x < layout.size.width; ++x) {
      const std::uint64_t pixel = pixel_at(numbers, layout, start, x);
      for (const std::uint64_t& mask : layout.masks) {
        const int absent = &mask == &layout.masks.back() ? 255 : 0;
        *level++ = static_cast<std::uint8_t>(mask == 0 ? absent : (pixel & mask) * 255 / mask);
      }
    }
    return rgba.data();
  };
  return {.size = layout.size, .samples = 4, .row = row};
}

} // namespace dt::examples
