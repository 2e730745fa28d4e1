#include "examples/train_controlnet/demo/shapes.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "base/files.h"
#include "examples/images/image.h"
#include "examples/support/random.h"

namespace dt::examples::demo {
namespace {

using Rgb = std::array<double, Image::kChannels>;

struct Colour {
  const char* name;
  Rgb rgb;
};

constexpr std::array<Colour, 4> kColours = {
    {{"red", {235, 70, 60}}, {"green", {70, 205, 95}}, {"blue", {75, 135, 245}}, {"yellow", {245, 215, 70}}}};
constexpr Rgb kBackground = {24, 24, 32};
constexpr int kTrainingPairs = 1024;
constexpr double kTurn = 2 * std::numbers::pi;

/// This is a regular polygon, or with no corners a disc. Lengths are in pixels.
struct Shape {
  int corners;
  double x;
  double y;
  double radius; // It reaches to a corner.
  double angle;  // It is measured in turns.

  /// Says how far a point lies inside the edge. It is negative outside.
  [[nodiscard]] double depth(double point_x, double point_y) const {
    const double distance = std::hypot(point_x - x, point_y - y);
    if (corners == 0) {
      return radius - distance;
    }
    const double sector = kTurn / corners;
    const double off_normal = std::remainder(std::atan2(point_y - y, point_x - x) - (angle * kTurn), sector);
    return (radius * std::cos(sector / 2)) - (distance * std::cos(off_normal));
  }
};

constexpr std::array<Shape, 8> kValidationShapes = {{{0, 10, 10, 7.5, 0},
                                                     {3, 17, 19, 13, 0.25},
                                                     {4, 21, 21, 10, 0},
                                                     {0, 17, 15, 12, 0},
                                                     {4, 13, 18, 12, 0.125},
                                                     {0, 23, 9, 6.5, 0},
                                                     {3, 13, 13, 12, 0.5},
                                                     {4, 19, 13, 12, 0.06}}};

Shape random_shape(Random& random) {
  const int corners = std::array{0, 3, 4}.at(random.below(3));
  const double radius = corners == 0 ? random.uniform(5.5, 12.5) : random.uniform(corners == 3 ? 10 : 8, 14);
  return {corners, random.uniform(radius, kSide - radius), random.uniform(radius, kSide - radius), radius,
          random.uniform()};
}

/// `coverage` gives the share of a pixel that is ink, from the pixel's depth in the shape.
std::string paint(const Shape& shape, const Rgb& paper, const Rgb& ink, double (*coverage)(double)) {
  Image image(kSide, kSide);
  for (int y = 0; y < kSide; ++y) {
    for (int x = 0; x < kSide; ++x) {
      const double share = std::clamp(coverage(shape.depth(x + 0.5, y + 0.5)), 0.0, 1.0);
      std::ranges::transform(paper, ink, image.at(x, y), [&](double from, double to) {
        return static_cast<std::uint8_t>(std::lround(std::lerp(from, to, share)));
      });
    }
  }
  return encode_png(image);
}

std::string outline(const Shape& shape) {
  return paint(shape, {0, 0, 0}, {255, 255, 255}, [](double depth) { return 1.25 - std::abs(depth); });
}

std::string filled(const Shape& shape, const Colour& colour) {
  return paint(shape, kBackground, colour.rgb, [](double depth) { return depth + 0.5; });
}

std::string caption(const Colour& colour) {
  return fmt::format("a {} shape", colour.name);
}

} // namespace

Shapes::Shapes(const std::filesystem::path& root) : folder(root), jsonl(root / "metadata.jsonl") {
  for (std::size_t i = 0; i < kValidationShapes.size(); ++i) {
    validation_outlines.push_back((folder / "validation" / fmt::format("{}.png", i)).string());
    validation_prompts.push_back(caption(kColours.at(i % kColours.size())));
  }
}

void Shapes::write() const {
  Random random(0);
  std::string rows;
  for (int i = 0; i < kTrainingPairs; ++i) {
    const Shape shape = random_shape(random);
    const Colour& colour = kColours.at(random.below(kColours.size()));
    const std::string name = fmt::format("{:04}.png", i);
    write_file(folder / "filled" / name, filled(shape, colour));
    write_file(folder / "outlines" / name, outline(shape));
    rows += fmt::format(R"({{"image": "filled/{0}", "conditioning_image": "outlines/{0}", "text": "{1}"}})", name,
                        caption(colour));
    rows += '\n';
  }
  write_file(jsonl, rows);
  for (std::size_t i = 0; i < kValidationShapes.size(); ++i) {
    write_file(validation_outlines[i], outline(kValidationShapes.at(i)));
  }
}

} // namespace dt::examples::demo
