#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "examples/images/image.h"

namespace dt::examples {

enum class Filter : std::uint8_t { Nearest, Box, Bilinear, Hamming, Bicubic, Lanczos };

/// By the names of torchvision's InterpolationMode.
[[nodiscard]] const std::map<std::string, Filter>& filters_by_name();

/// This is a window on a scaled image.
struct Framing {
  /// This is what the whole image is scaled to.
  Size scaled;
  /// This is the window, which lies within the scaled image.
  Size size;
  int left = 0;
  int top = 0;
  /// The scaled image is mirrored before the window is cut.
  bool flipped = false;
};

/// Gives the middle of the least scaling that covers `target`. For a square that is torchvision's Resize and
/// CenterCrop. A random crop sets `left` from 0 to `scaled.width - size.width`, and `top` likewise.
[[nodiscard]] Framing centred(Size source, Size target);

/// Gives the very pixels of Pillow's resize, flip and crop, and computes only those.
[[nodiscard]] Image frame(const Image& image, const Framing& framing, Filter filter);

} // namespace dt::examples
