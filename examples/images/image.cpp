#include "examples/images/image.h"

#include <cstring>

#include "base/text.h"
#include "dt/errors.h"
#include "examples/images/stored.h"

namespace dt::examples {
namespace {

constexpr int kRgba = 4;

template <typename Read>
auto naming_the_file(const std::string& name, const Read& read) {
  try {
    return read();
  } catch (const InputError& error) {
    throw InputError("cannot decode the image " + printable(name) + ": " + error.what() +
                     ". Replace it, or leave it out.");
  }
}

/// Divides by 255, to the nearest level.
std::uint8_t rounded_level(int product) {
  return static_cast<std::uint8_t>((product + 127) / 255);
}

/// Fills `rgba` from a stored row, as Pillow converts one that has no profile.
template <typename Sample>
void unpack(const StoredImage& stored, const std::uint8_t* row, std::uint8_t* rgba) {
  const auto* pixel = reinterpret_cast<const Sample*>(row);
  const auto level = [&](int sample) { return static_cast<std::uint8_t>(pixel[sample] >> (8 * (sizeof(Sample) - 1))); };
  const int colours = stored.colours;
  const int samples = stored.samples;
  for (const std::uint8_t* end = rgba + (std::ptrdiff_t{kRgba} * stored.size.width); rgba != end; rgba += kRgba) {
    for (int channel = 0; channel < Image::kChannels; ++channel) {
      rgba[channel] = colours > Image::kChannels ? rounded_level((255 - level(channel)) * (255 - level(3)))
                                                 : level(colours == 1 ? 0 : channel);
    }
    rgba[3] = samples > colours ? level(colours) : 255;
    pixel += samples;
  }
}

Colour shown(const std::uint8_t* rgba, Content content, Colour background) {
  const std::uint8_t opacity = rgba[3];
  if (content != Content::Colour) {
    // This is the luma of ITU-R 601, in Pillow's fixed point.
    const int luma = ((rgba[0] * 19595) + (rgba[1] * 38470) + (rgba[2] * 7471) + 0x8000) >> 16;
    const std::uint8_t grey = content == Content::Alpha ? opacity : rounded_level(luma * opacity);
    return {grey, grey, grey};
  }
  const auto blend = [&](int i) { return rounded_level((rgba[i] * opacity) + (background.at(i) * (255 - opacity))); };
  return {blend(0), blend(1), blend(2)};
}

bool is_transposed(std::uint64_t orientation) {
  return orientation >= 5 && orientation <= 8;
}

/// Gives the offset in the upright image of a stored pixel.
std::ptrdiff_t upright_offset(const StoredImage& stored, int x, int y) {
  const auto [width, height] = stored.size;
  const std::uint64_t turn = stored.orientation;
  const std::ptrdiff_t across = turn == 2 || turn == 3 || turn == 7 || turn == 8 ? width - 1 - x : x;
  const std::ptrdiff_t down = turn == 3 || turn == 4 || turn == 6 || turn == 7 ? height - 1 - y : y;
  return Image::kChannels * (is_transposed(turn) ? (across * height) + down : (down * width) + across);
}

} // namespace

ImageFile::ImageFile(std::string_view bytes, std::string name)
    : name_(std::move(name)),
      stored_(naming_the_file(name_, [&] { return std::make_shared<StoredImage>(open_stored(bytes)); })) {}

Size ImageFile::size() const {
  return is_transposed(stored_->orientation) ? Size{stored_->size.height, stored_->size.width} : stored_->size;
}

std::int64_t ImageFile::decoding_bytes() const {
  return std::int64_t{Image::kChannels + stored_->scratch_bytes} * stored_->size.width * stored_->size.height;
}

Image ImageFile::decode(Content content, Colour background) && {
  Image image(size().width, size().height);
  const std::shared_ptr<const StoredImage> owner = std::move(stored_); // The decoder's memory is freed on return.
  const StoredImage& stored = *owner;
  // A mask's levels are weights, which no profile describes.
  const ProfileTransform to_srgb = content == Content::Colour ? transform_to_srgb(stored) : nullptr;
  const bool as_stored = content == Content::Colour && !to_srgb && !stored.wide && stored.samples == Image::kChannels;
  const std::ptrdiff_t step = upright_offset(stored, 1, 0) - upright_offset(stored, 0, 0);
  const std::ptrdiff_t width = stored.size.width;
  std::vector<std::uint8_t> rgba(kRgba * width);
  for (int y = 0; y < stored.size.height; ++y) {
    const std::uint8_t* row = naming_the_file(name_, [&] { return stored.row(y); });
    std::uint8_t* first = image.pixels.data() + upright_offset(stored, 0, y);
    if (as_stored) {
      for (std::ptrdiff_t x = 0; x < width; ++x) {
        std::memcpy(first + (x * step), row + (x * Image::kChannels), Image::kChannels);
      }
      continue;
    }
    (stored.wide ? unpack<std::uint16_t> : unpack<std::uint8_t>)(stored, row, rgba.data());
    if (to_srgb) {
      to_srgb(row, rgba.data());
    }
    for (std::ptrdiff_t x = 0; x < width; ++x) {
      std::memcpy(first + (x * step), shown(&rgba[kRgba * x], content, background).data(), Image::kChannels);
    }
  }
  return image;
}

} // namespace dt::examples
