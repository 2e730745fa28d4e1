// libvips reads TGA, PCX, SGI, QOI and DDS only through ImageMagick, and no small library has them all. Each is a
// header and then pixels, plain or in runs.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "dt/errors.h"
#include "examples/images/stored.h"

namespace dt::examples {
namespace {

using Rgba = std::array<std::uint8_t, 4>;
using Pixels = std::vector<Rgba>;

constexpr std::uint8_t kOpaque = 255;

/// Reads numbers in turn, and throws at the end of the file.
struct Cursor {
  HeaderNumbers numbers;
  std::uint64_t offset = 0;

  std::uint64_t take(std::uint64_t length) {
    offset += length;
    if (offset > numbers.bytes.size()) {
      throw InputError("its data is damaged or cut short");
    }
    return numbers.at(offset - length, length);
  }
  std::uint8_t byte() { return static_cast<std::uint8_t>(take(1)); }
};

void require_usual(bool usual, const char* format) {
  if (!usual) {
    throw InputError(fmt::format("it is {} of a damaged, rare or compressed kind, which must be saved as PNG", format));
  }
}

/// `fill` gets all pixels, black and opaque, when the first row is asked for. Runs can be read only from their start,
/// which may be the bottom row.
StoredImage decoded_at_once(Size size, std::function<void(Pixels&)> fill) {
  const auto row = [size, fill = std::move(fill), pixels = Pixels()](int y) mutable {
    if (pixels.empty()) {
      pixels.resize(static_cast<std::size_t>(size.width) * size.height, {0, 0, 0, kOpaque});
      fill(pixels);
    }
    return pixels[static_cast<std::size_t>(y) * size.width].data();
  };
  return {.size = size, .samples = sizeof(Rgba), .scratch_bytes = sizeof(Rgba), .row = row};
}

ChannelMasks grey_masks(bool has_alpha) {
  return {0xff, 0xff, 0xff, has_alpha ? 0xff00U : 0U};
}

ChannelMasks tga_masks(std::uint64_t bits, bool has_alpha) {
  return bits <= 16 ? ChannelMasks{0x7c00, 0x3e0, 0x1f, 0}
                    : ChannelMasks{0xff0000, 0xff00, 0xff, bits == 32 && has_alpha ? 0xff000000 : 0};
}

/// Gives the pixel after `last`, and sets how many more times it repeats.
Rgba next_qoi_pixel(Cursor& cursor, Rgba last, const std::array<Rgba, 64>& seen, int& repeats) {
  const auto add = [&](int channel, int change) { last.at(channel) += change; };
  const int tag = cursor.byte();
  const int value = tag & 0x3f;
  if (tag >= 0xfe) {
    std::generate_n(last.begin(), tag == 0xfe ? 3 : 4, [&] { return cursor.byte(); });
  } else if (tag >= 0xc0) {
    repeats = value;
  } else if (tag >= 0x80) {
    const int others = cursor.byte();
    add(0, value - 40 + (others >> 4));
    add(1, value - 32);
    add(2, value - 40 + (others & 0xf));
  } else if (tag >= 0x40) {
    add(0, (value >> 4) - 2);
    add(1, ((value >> 2) & 3) - 2);
    add(2, (value & 3) - 2);
  } else {
    last = seen.at(value);
  }
  return last;
}

/// Gives one channel of one row of an SGI file. A sample is `depth` bytes, of which the first is kept.
std::vector<std::uint8_t> sgi_line(Cursor cursor, std::size_t width, std::uint64_t depth, bool in_runs) {
  std::vector<std::uint8_t> line;
  const auto sample = [&] { return static_cast<std::uint8_t>(cursor.take(depth) >> (8 * (depth - 1))); };
  while (line.size() < width) {
    const std::uint64_t packet = in_runs ? cursor.take(depth) : 0x81;
    const std::size_t count = packet & 0x7f;
    require_usual(count > 0, "SGI");
    if ((packet & 0x80) == 0) {
      line.insert(line.end(), count, sample());
    } else {
      std::generate_n(std::back_inserter(line), count, sample);
    }
  }
  return line;
}

} // namespace

StoredImage open_tga(std::string_view bytes) {
  const HeaderNumbers numbers{bytes};
  const bool mapped = numbers.at(1, 1) == 1;
  const bool grey = numbers.at(2, 1) % 8 == 3;
  const std::uint64_t bits = numbers.at(16, 1);
  const std::uint64_t colour_bits = mapped ? numbers.at(7, 1) : bits;
  const std::uint64_t flags = numbers.at(17, 1);
  const auto among = [](std::uint64_t value, std::initializer_list<std::uint64_t> all) {
    return std::ranges::count(all, value) > 0;
  };
  require_usual((!(mapped || grey) || among(bits, {8, 16})) && (grey || among(colour_bits, {15, 16, 24, 32})), "TGA");
  const ChannelMasks masks = grey ? grey_masks(bits == 16) : tga_masks(colour_bits, mapped || flags % 16 != 0);
  const Size size = checked_size(numbers.at(12, 2), numbers.at(14, 2));
  return decoded_at_once(size, [=](Pixels& pixels) {
    Cursor cursor{numbers, 18 + numbers.at(0, 1)};
    Pixels palette(mapped ? numbers.at(3, 2) : 0);
    std::generate_n(std::back_inserter(palette), mapped ? numbers.at(5, 2) : 0,
                    [&] { return unpack_channels(cursor.take((colour_bits + 7) / 8), masks); });
    const std::size_t width = size.width;
    for (std::size_t i = 0; i < pixels.size();) {
      const std::uint64_t packet = numbers.at(2, 1) > 8 ? cursor.byte() : 0;
      std::uint64_t value = 0;
      for (std::uint64_t n = 0; n <= packet % 0x80 && i < pixels.size(); ++n, ++i) {
        value = n == 0 || packet < 0x80 ? cursor.take((bits + 7) / 8) : value;
        require_usual(!mapped || value < palette.size(), "TGA");
        const std::size_t x = (flags & 0x10) == 0 ? i % width : width - 1 - (i % width);
        const std::size_t y = (flags & 0x20) != 0 ? i / width : size.height - 1 - (i / width);
        pixels[(y * width) + x] = mapped ? palette[value] : unpack_channels(value, masks);
      }
    }
  });
}

StoredImage open_pcx(std::string_view bytes) {
  constexpr std::uint64_t kHeaderBytes = 128;
  constexpr std::uint64_t kPaletteBytes = 768;
  const HeaderNumbers numbers{bytes};
  const std::uint64_t bits = numbers.at(3, 1);
  const std::uint64_t planes = numbers.at(65, 1);
  const std::uint64_t stride = numbers.at(66, 2);
  const Size size = checked_size(numbers.at(8, 2) + 1 - numbers.at(4, 2), numbers.at(10, 2) + 1 - numbers.at(6, 2));
  const bool mapped = bits == 8 && planes == 1;
  const std::uint64_t end = bytes.size() - (mapped ? std::min(kPaletteBytes, bytes.size()) : 0);
  require_usual((mapped ? numbers.at(end - 1, 1) == 12 && end > kHeaderBytes
                        : (bits == 1 && planes == 1) || (bits == 8 && (planes == 3 || planes == 4))) &&
                    stride * 8 >= bits * size.width,
                "PCX");
  return decoded_at_once(size, [=](Pixels& pixels) {
    Cursor cursor{{bytes.substr(0, end)}, kHeaderBytes};
    std::vector<std::uint8_t> line; // A run may go on into the next row.
    for (auto pixel = pixels.begin(); pixel != pixels.end();) {
      while (line.size() < planes * stride) {
        const std::uint8_t first = cursor.byte();
        line.insert(line.end(), first >= 0xc0 ? first - 0xc0 : 1, first >= 0xc0 ? cursor.byte() : first);
      }
      for (int x = 0; x < size.width; ++x, ++pixel) {
        for (std::uint64_t channel = 0; channel < std::max<std::uint64_t>(planes, 3); ++channel) {
          pixel->at(channel) = bits == 1 ? 255 * ((line[x / 8] >> (7 - (x % 8))) & 1)
                               : mapped  ? numbers.at(end + (3UL * line[x]) + channel, 1)
                                         : line[(channel * stride) + x];
        }
      }
      line.erase(line.begin(), line.begin() + static_cast<std::ptrdiff_t>(planes * stride));
    }
  });
}

StoredImage open_sgi(std::string_view bytes) {
  constexpr std::uint64_t kHeaderBytes = 512;
  const HeaderNumbers numbers{bytes, /*big_endian=*/true};
  const bool in_runs = numbers.at(2, 1) == 1;
  const std::uint64_t depth = numbers.at(3, 1);
  const std::uint64_t planes = numbers.at(4, 2) < 3 ? 1 : numbers.at(10, 2);
  require_usual((depth == 1 || depth == 2) && planes >= 1 && planes <= 4, "SGI");
  const Size size = checked_size(numbers.at(6, 2), numbers.at(8, 2));
  return decoded_at_once(size, [=](Pixels& pixels) {
    const std::uint64_t width = size.width;
    const std::uint64_t height = size.height;
    for (std::uint64_t i = 0; i < planes * height; ++i) {
      const std::uint64_t start =
          in_runs ? Cursor{numbers, kHeaderBytes + (4 * i)}.take(4) : kHeaderBytes + (i * width * depth);
      const std::vector<std::uint8_t> line = sgi_line({numbers, start}, width, depth, in_runs);
      // With one or two planes, the first is grey and the second is the opacity.
      const std::uint64_t plane = i / height;
      const std::uint64_t channel = planes == 2 && plane == 1 ? 3 : plane;
      for (std::uint64_t x = 0; x < width; ++x) {
        std::fill_n(&pixels[((height - 1 - (i % height)) * width) + x].at(channel), planes < 3 && plane == 0 ? 3 : 1,
                    line[x]);
      }
    }
  });
}

StoredImage open_qoi(std::string_view bytes) {
  const HeaderNumbers numbers{bytes, /*big_endian=*/true};
  return decoded_at_once(checked_size(numbers.at(4, 4), numbers.at(8, 4)), [numbers](Pixels& pixels) {
    Cursor cursor{numbers, 14};
    std::array<Rgba, 64> seen{};
    Rgba last = {0, 0, 0, kOpaque};
    int repeats = 0;
    for (Rgba& pixel : pixels) {
      if (repeats > 0) {
        --repeats;
      } else {
        last = next_qoi_pixel(cursor, last, seen, repeats);
        seen.at(((3 * last[0]) + (5 * last[1]) + (7 * last[2]) + (11 * last[3])) % seen.size()) = last;
      }
      pixel = last;
    }
  });
}

StoredImage open_dds(std::string_view bytes) {
  constexpr std::uint64_t kRgbFlag = 0x40;
  constexpr std::uint64_t kGreyFlag = 0x20000;
  const HeaderNumbers numbers{bytes};
  const std::uint64_t flags = numbers.at(80, 4);
  const std::uint64_t bits = numbers.at(88, 4);
  const bool has_alpha = flags % 2 == 1;
  const bool grey = (flags & kGreyFlag) != 0;
  require_usual(
      grey ? bits == (has_alpha ? 16 : 8) : (flags & kRgbFlag) != 0 && (bits == 16 || bits == 24 || bits == 32), "DDS");
  const ChannelMasks masks =
      grey ? grey_masks(has_alpha)
           : ChannelMasks{numbers.at(92, 4), numbers.at(96, 4), numbers.at(100, 4), has_alpha ? numbers.at(104, 4) : 0};
  return decoded_at_once(checked_size(numbers.at(16, 4), numbers.at(12, 4)), [=](Pixels& pixels) {
    Cursor cursor{numbers, 128};
    std::ranges::generate(pixels, [&] { return unpack_channels(cursor.take(bits / 8), masks); });
  });
}

} // namespace dt::examples
