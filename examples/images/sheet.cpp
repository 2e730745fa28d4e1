#include "examples/images/sheet.h"

#include <algorithm>
#include <cmath>

namespace dt::examples {
namespace {

constexpr int kSmallestTile = 128;
constexpr int kGap = 4;
constexpr int kMargin = 16;

void paste(const Image& image, int zoom, int left, int top, Image& sheet) {
  for (int y = 0; y < image.height * zoom; ++y) {
    for (int x = 0; x < image.width * zoom; ++x) {
      std::copy_n(image.at(x / zoom, y / zoom), Image::kChannels, sheet.at(left + x, top + y));
    }
  }
}

} // namespace

Image contact_sheet(const std::vector<std::vector<Image>>& groups) {
  const Image& first = groups.at(0).at(0);
  const int count = static_cast<int>(groups.size());
  const int group_size = static_cast<int>(groups[0].size());
  const int zoom = (kSmallestTile + first.width - 1) / first.width;
  const int tile_width = (first.width * zoom) + kGap;
  const int group_width = (tile_width * group_size) - kGap + kMargin;
  const int group_height = (first.height * zoom) + kMargin;
  const int across = static_cast<int>(std::ceil(std::sqrt(static_cast<double>(count) / group_size)));
  const int down = (count + across - 1) / across;

  Image sheet((across * group_width) + kMargin, (down * group_height) + kMargin, 255);
  for (int group = 0; group < count; ++group) {
    for (int i = 0; i < group_size; ++i) {
      paste(groups[group].at(i), zoom, kMargin + (group % across * group_width) + (i * tile_width),
            kMargin + (group / across * group_height), sheet);
    }
  }
  return sheet;
}

} // namespace dt::examples
