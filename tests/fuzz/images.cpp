// An input is an image file. It reaches the choice of format, EXIF, BMP, PNG's chunks and the calls into libvips.

#include <cstdint>

#include "examples/images/resize.h"
#include "tests/fuzz/harness.h"

void dt::fuzz::try_input(std::string_view input) {
  using namespace examples;
  constexpr std::int64_t kMostPixels = 1 << 14; // More would only be slower.
  accept_or_refuse([&] {
    ImageFile file(input, "input");
    const Size size = file.size();
    if (std::int64_t{size.width} * size.height > kMostPixels) {
      return;
    }
    const Image image = std::move(file).decode(static_cast<Content>(input.size() % 3));
    require(image.size() == size, "the header gives the image's size");
    const auto filter = static_cast<Filter>(input.size() / 3 % filters_by_name().size());
    require(frame(image, centred(size, {5, 3}), filter).size() == Size{5, 3}, "a window has its size");
  });
}
