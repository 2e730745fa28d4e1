// libvips reads BMP and icons only through ImageMagick, which dt keeps away from its users' files.

#include <algorithm>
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

struct Layout {
  Size size;
  bool top_down = false;
  std::uint64_t bits = 0;
  std::uint64_t pixels = 0;
  std::uint64_t row_bytes = 0;
  std::uint64_t palette = 0;
  std::uint64_t entry_bytes = 0;
  ChannelMasks masks{0xff0000, 0xff00, 0xff, 0};
  /// An icon without alpha has a bit for each pixel there, which is set where it is transparent.
  std::uint64_t holes = 0;
};

/// `numbers` starts after any file header, which alone states where the `pixels` are.
Layout layout_of(const HeaderNumbers& numbers, std::optional<std::uint64_t> pixels, bool is_icon) {
  const std::uint64_t header = numbers.at(0, 4);
  const bool old = header == kOldHeaderBytes;
  if (header < kOldHeaderBytes || (!old && header < 40) || numbers.bytes.size() < header) {
    throw InputError("the BMP header is damaged or cut short");
  }
  // An icon's height counts the rows of its holes too.
  const std::int64_t height = static_cast<std::int32_t>(old ? numbers.at(6, 2) : numbers.at(8, 4)) / (is_icon ? 2 : 1);
  Layout layout{.size = checked_size(numbers.at(4, old ? 2 : 4), std::abs(height)),
                .top_down = height < 0,
                .bits = numbers.at(old ? 10 : 14, 2),
                .palette = header,
                .entry_bytes = old ? 3U : 4U};
  const std::uint64_t compression = old ? kPlain : numbers.at(16, 4);
  const bool known_depth = layout.bits == 24 || (std::has_single_bit(layout.bits) && layout.bits <= 32);
  if (compression == kBitFields && known_depth && layout.bits >= 16) {
    layout.masks = {numbers.at(40, 4), numbers.at(44, 4), numbers.at(48, 4), header >= 56 ? numbers.at(52, 4) : 0};
  } else if (compression != kPlain || !known_depth) {
    throw InputError("it is a BMP of a compressed or rare kind, which dt does not read");
  } else if (layout.bits == 16) {
    layout.masks = {0x7c00, 0x3e0, 0x1f, 0};
  } else if (layout.bits == 32 && is_icon) {
    layout.masks.back() = 0xff000000;
  }
  const std::uint64_t colours = numbers.at(32, 4) == 0 && layout.bits <= 8 ? 1U << layout.bits : numbers.at(32, 4);
  layout.pixels = pixels.value_or(header + (compression == kBitFields && header == 40 ? 12 : 0) + (4 * colours));
  const std::uint64_t row_bits = layout.bits * layout.size.width;
  layout.row_bytes = (row_bits + 31) / 32 * 4;
  // Some writers leave out the last row's padding.
  const std::uint64_t end = layout.pixels + (layout.row_bytes * (layout.size.height - 1)) + ((row_bits + 7) / 8);
  if (layout.pixels < layout.palette || layout.pixels > numbers.bytes.size() || end > numbers.bytes.size()) {
    throw InputError("the BMP data is damaged or cut short");
  }
  layout.holes = is_icon && layout.bits < 32 ? layout.pixels + (layout.row_bytes * layout.size.height) : 0;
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

StoredImage open_bitmap(std::string_view bytes, std::optional<std::uint64_t> pixels, bool is_icon) {
  const HeaderNumbers numbers{bytes};
  const Layout layout = layout_of(numbers, pixels, is_icon);
  const auto row = [=, rgba = std::vector<std::array<std::uint8_t, 4>>(layout.size.width)](int y) mutable {
    const std::uint64_t line = layout.top_down ? y : layout.size.height - 1 - y;
    const std::uint64_t holes = layout.holes + (line * ((rgba.size() + 31) / 32 * 4));
    for (std::size_t x = 0; x < rgba.size(); ++x) {
      rgba[x] = unpack_channels(pixel_at(numbers, layout, layout.pixels + (line * layout.row_bytes), x), layout.masks);
      if (layout.holes != 0 && (numbers.at(holes + (x / 8), 1) & (0x80U >> (x % 8))) != 0) {
        rgba[x].back() = 0;
      }
    }
    return rgba.front().data();
  };
  return {.size = layout.size, .samples = 4, .row = row};
}

} // namespace

std::array<std::uint8_t, 4> unpack_channels(std::uint64_t pixel, const ChannelMasks& masks) {
  const auto level = [pixel](std::uint64_t mask, std::uint64_t absent) {
    return static_cast<std::uint8_t>(mask == 0 ? absent : (pixel & mask) * 255 / mask);
  };
  return {level(masks[0], 0), level(masks[1], 0), level(masks[2], 0), level(masks[3], 255)};
}

StoredImage open_bmp(std::string_view bytes) {
  return open_bitmap(bytes.substr(std::min(kFileHeaderBytes, bytes.size())),
                     HeaderNumbers{bytes}.at(10, 4) - kFileHeaderBytes, /*is_icon=*/false);
}

StoredImage open_dib(std::string_view bytes) {
  return open_bitmap(bytes, std::nullopt, /*is_icon=*/false);
}

StoredImage open_ico(std::string_view bytes) {
  constexpr std::uint64_t kFirstEntry = 6;
  constexpr std::uint64_t kEntryBytes = 16;
  const HeaderNumbers numbers{bytes};
  // The largest image counts, and of those the deepest. A width of 0 means 256.
  const auto rank = [&](std::uint64_t at) { return std::pair((numbers.at(at, 1) + 255) % 256, numbers.at(at + 6, 2)); };
  std::uint64_t best = kFirstEntry;
  for (std::uint64_t i = 1; i < numbers.at(4, 2); ++i) {
    best = std::max(best, kFirstEntry + (i * kEntryBytes), [&](auto a, auto b) { return rank(a) < rank(b); });
  }
  const std::string_view image =
      bytes.substr(std::min(numbers.at(best + 12, 4), bytes.size()), numbers.at(best + 8, 4));
  if (image.size() != numbers.at(best + 8, 4)) {
    throw InputError("the ICO data is damaged or cut short");
  }
  return image.starts_with("\x89PNG") ? open_stored(image) : open_bitmap(image, std::nullopt, /*is_icon=*/true);
}

} // namespace dt::examples
