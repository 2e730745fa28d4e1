// Reads the colour spaces that files state by numbers, and not by a profile. libvips tells of none of them.

#include <algorithm>
#include <cmath>
#include <map>
#include <vector>

#include "examples/images/stored.h"

namespace dt::examples {
namespace {

/// Takes the codes of ITU-T H.273. One that is unspecified or unknown means what sRGB has, as it does to browsers,
/// which also show the curves of video, BT.709 and its like, as sRGB's.
ColourSpace coded_space(std::uint64_t primaries, std::uint64_t transfer) {
  static const std::map<std::uint64_t, Chromaticities> known = {
      {4, {0.310, 0.316, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08}},        // NTSC of 1953
      {5, {0.3127, 0.329, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06}},       // PAL
      {6, {0.3127, 0.329, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07}},     // SMPTE 170M
      {7, {0.3127, 0.329, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07}},     // SMPTE 240M
      {8, {0.310, 0.316, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049}},  // Film
      {9, {0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046}},  // BT.2020
      {11, {0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06}},      // DCI-P3
      {12, {0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06}},     // Display P3
      {22, {0.3127, 0.329, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077}}}; // EBU 3213
  static const std::map<std::uint64_t, double> gammas = {{4, 2.2}, {5, 2.8}, {8, 1}, {17, 2.6}};
  ColourSpace space;
  if (known.contains(primaries)) {
    space.chromaticities = known.at(primaries);
  }
  if (gammas.contains(transfer)) {
    space.curve = Curve::Power;
    space.gamma = gammas.at(transfer);
  } else if (transfer == 16 || transfer == 18) {
    space.curve = transfer == 16 ? Curve::Pq : Curve::Hlg;
  }
  return space;
}

struct Box {
  std::string_view type;
  std::string_view contents;
};

/// Splits the contents of a HEIF file, or of one of its boxes, from `start` on.
std::vector<Box> boxes_in(std::string_view bytes, std::uint64_t start = 0) {
  constexpr std::size_t kMostBoxes = 1 << 16;
  const HeaderNumbers numbers{bytes, /*big_endian=*/true};
  std::vector<Box> boxes;
  while (start + 8 <= bytes.size() && boxes.size() < kMostBoxes) {
    const std::uint64_t stated = numbers.at(start, 4);
    const std::uint64_t head = stated == 1 ? 16 : 8;
    const std::uint64_t length = stated == 1 ? numbers.at(start + 8, 8) : stated == 0 ? bytes.size() - start : stated;
    if (length < head || length > bytes.size() - start) {
      break;
    }
    boxes.push_back({bytes.substr(start + 4, 4), bytes.substr(start + head, length - head)});
    start += length;
  }
  return boxes;
}

/// Gives the contents of the first box of a type, or nothing.
HeaderNumbers box_of(const std::vector<Box>& boxes, std::string_view type) {
  const auto found = std::ranges::find(boxes, type, &Box::type);
  return {found == boxes.end() ? "" : found->contents, /*big_endian=*/true};
}

/// Gives an item's own `nclx`. A thumbnail, a depth map or a gain map in the same file has another.
std::optional<ColourSpace> nclx_of(std::uint64_t item, const std::vector<Box>& iprp) {
  const std::vector<Box> properties = boxes_in(box_of(iprp, "ipco").bytes);
  const HeaderNumbers map = box_of(iprp, "ipma");
  const std::uint64_t id_bytes = map.at(0, 1) == 0 ? 2 : 4;
  const std::uint64_t place_bytes = 1 + (map.at(3, 1) % 2);
  for (std::uint64_t entry = 8; entry < map.bytes.size();) {
    const bool wanted = map.at(entry, id_bytes) == item;
    std::uint64_t count = map.at(entry + id_bytes, 1);
    for (entry += id_bytes + 1; count > 0; --count, entry += place_bytes) {
      // Places count from 1, and their top bit marks a property as essential.
      const std::uint64_t place = (map.at(entry, place_bytes) % (1U << ((8 * place_bytes) - 1))) - 1;
      if (wanted && place < properties.size() && properties[place].type == "colr" &&
          properties[place].contents.starts_with("nclx")) {
        const HeaderNumbers codes{properties[place].contents, /*big_endian=*/true};
        return coded_space(codes.at(4, 2), codes.at(6, 2));
      }
    }
  }
  return std::nullopt;
}

} // namespace

std::string_view png_chunk(std::string_view png, std::string_view type, std::string_view before) {
  constexpr std::uint64_t kFrameBytes = 12; // This is a chunk's length, type and checksum.
  const HeaderNumbers numbers{png, /*big_endian=*/true};
  for (std::uint64_t chunk = 8; chunk + kFrameBytes <= png.size() && png.substr(chunk + 4, 4) != before;
       chunk += kFrameBytes + numbers.at(chunk, 4)) {
    if (png.substr(chunk + 4, 4) == type) {
      return png.substr(chunk + 8, numbers.at(chunk, 4));
    }
  }
  return {};
}

std::optional<ColourSpace> png_colour_space(std::string_view png, bool has_profile) {
  const auto chunk = [&](const char* type) { return HeaderNumbers{png_chunk(png, type, "IDAT"), /*big_endian=*/true}; };
  if (const HeaderNumbers codes = chunk("cICP"); !codes.bytes.empty()) {
    return coded_space(codes.at(0, 1), codes.at(1, 1));
  }
  if (has_profile || !chunk("sRGB").bytes.empty()) {
    return std::nullopt;
  }
  constexpr double kUnit = 100'000;
  ColourSpace space;
  if (const HeaderNumbers points = chunk("cHRM"); !points.bytes.empty()) {
    Chromaticities stated{};
    for (std::size_t i = 0; i < stated.size(); ++i) {
      stated.at(i) = static_cast<double>(points.at(4 * i, 4)) / kUnit;
    }
    if (!std::ranges::equal(stated, space.chromaticities, [](double a, double b) { return std::abs(a - b) < 0.002; })) {
      space.chromaticities = stated;
    }
  }
  // Many writers mark an sRGB file with a gamma of 2.2, which is the nearest that this chunk can say.
  if (const auto inverse = static_cast<double>(chunk("gAMA").at(0, 4));
      inverse > 0 && (space != ColourSpace() || std::abs((kUnit / inverse) - 2.2) > 0.05)) {
    space.curve = Curve::Power;
    space.gamma = kUnit / inverse;
  }
  return space;
}

std::optional<ColourSpace> heif_colour_space(std::string_view heif) {
  const std::vector<Box> meta = boxes_in(box_of(boxes_in(heif), "meta").bytes, 4);
  const std::vector<Box> iprp = boxes_in(box_of(meta, "iprp").bytes);
  const HeaderNumbers primary = box_of(meta, "pitm");
  const std::uint64_t item = primary.at(4, primary.at(0, 1) == 0 ? 2 : 4);
  if (const auto own = nclx_of(item, iprp)) {
    return own;
  }
  // A phone's photo is a grid of tiles, and some phones describe only the tiles.
  const HeaderNumbers references = box_of(meta, "iref");
  const std::uint64_t id_bytes = references.at(0, 1) == 0 ? 2 : 4;
  for (const auto& [type, contents] : boxes_in(references.bytes, 4)) {
    if (const HeaderNumbers ids{contents, /*big_endian=*/true}; type == "dimg" && ids.at(0, id_bytes) == item) {
      return nclx_of(ids.at(id_bytes + 2, id_bytes), iprp);
    }
  }
  return std::nullopt;
}

} // namespace dt::examples
