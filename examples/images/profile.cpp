// libvips would build a transform anew for each image, and move the levels of an sRGB file by rounding. So this calls
// Little CMS, which libvips itself uses.

#include <lcms2.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>

#include "examples/images/stored.h"

namespace dt::examples {
namespace {

using Transform = std::shared_ptr<void>;
using Profile = std::unique_ptr<void, decltype(&cmsCloseProfile)>;

cmsUInt32Number layout_of(int colours, int samples, bool wide) {
  const int space = colours == 1 ? PT_GRAY : colours == 3 ? PT_RGB : PT_CMYK;
  return COLORSPACE_SH(space) | CHANNELS_SH(colours) | EXTRA_SH(samples - colours) | BYTES_SH(wide ? 2 : 1);
}

/// Gives the light of a level of HDR, in units of the white of paper, which ITU-R BT.2408 puts at 203 cd/m^2.
double hdr_light(Curve curve, double level) {
  if (curve == Curve::Pq) {
    const double root = std::pow(level, 1 / 78.84375);
    return 10'000.0 / 203 * std::pow(std::max(root - 0.8359375, 0.0) / (18.8515625 - (18.6875 * root)), 16384.0 / 2610);
  }
  const double scene =
      level <= 0.5 ? level * level / 3 : (std::exp((level - 0.55991073) / 0.17883277) + 0.28466892) / 12;
  return 1000.0 / 203 * std::pow(scene, 1.2);
}

cmsToneCurve* make_curve(const ColourSpace& space) {
  if (space.curve == Curve::Power) {
    return cmsBuildGamma(nullptr, space.gamma);
  }
  if (space.curve == Curve::Srgb) {
    constexpr std::array kSrgb = {2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045};
    return cmsBuildParametricToneCurve(nullptr, 4, kSrgb.data());
  }
  // sRGB has nothing brighter than paper, so the highlights share the range above the knee, and are not clipped.
  constexpr double kKnee = 0.75;
  std::vector<std::uint16_t> table(4096);
  for (std::size_t i = 0; i < table.size(); ++i) {
    const double light = hdr_light(space.curve, static_cast<double>(i) / static_cast<double>(table.size() - 1));
    const double excess = std::max(light - kKnee, 0.0);
    table[i] = std::lround(UINT16_MAX * (std::min(light, kKnee) + ((1 - kKnee) * excess / (1 - kKnee + excess))));
  }
  return cmsBuildTabulatedToneCurve16(nullptr, table.size(), table.data());
}

/// Gives null if the description is damaged.
Profile profile_of(const StoredImage& stored) {
  if (!stored.space) {
    return {cmsOpenProfileFromMem(stored.profile.data(), stored.profile.size()), cmsCloseProfile};
  }
  const std::unique_ptr<cmsToneCurve, decltype(&cmsFreeToneCurve)> curve(make_curve(*stored.space), cmsFreeToneCurve);
  const auto point = [&xy = stored.space->chromaticities](std::size_t i) {
    return cmsCIExyY{xy.at(2 * i), xy.at((2 * i) + 1), 1};
  };
  const cmsCIExyY white = point(0);
  const cmsCIExyYTRIPLE primaries{point(1), point(2), point(3)};
  const std::array curves = {curve.get(), curve.get(), curve.get()};
  if (!curve || white.y <= 0) {
    return {nullptr, cmsCloseProfile};
  }
  return {stored.colours == 1 ? cmsCreateGrayProfile(cmsD50_xyY(), curve.get())
                              : cmsCreateRGBProfile(&white, &primaries, curves.data()),
          cmsCloseProfile};
}

Transform make_transform(const Profile& source, cmsUInt32Number layout) {
  const Profile srgb(cmsCreate_sRGBProfile(), cmsCloseProfile);
  // For 16 bits, Little CMS would interpolate in a coarse table, which darkens a linear image's shadows.
  const cmsUInt32Number flags = T_BYTES(layout) == 2 ? cmsFLAGS_NOOPTIMIZE : 0;
  void* made =
      source ? cmsCreateTransform(source.get(), layout, srgb.get(), TYPE_RGBA_8, INTENT_PERCEPTUAL, flags) : nullptr;
  return made == nullptr ? nullptr : Transform(made, cmsDeleteTransform);
}

/// sRGB has many profiles, which differ in their rounding. So one is known by what it does to a grid of colours.
bool is_srgb(const Profile& profile, int colours) {
  constexpr int kLevels = 18;
  constexpr int kRounding = 2;
  const Transform transform = make_transform(profile, layout_of(colours, colours, /*wide=*/false));
  for (int i = 0; transform && i < kLevels * kLevels * kLevels; ++i) {
    const auto level = [](int step) { return static_cast<std::uint8_t>(step % kLevels * 255 / (kLevels - 1)); };
    const std::array<std::uint8_t, 3> given = {level(i), level(i / kLevels), level(i / kLevels / kLevels)};
    std::array<std::uint8_t, 4> shown{};
    cmsDoTransform(transform.get(), given.data(), shown.data(), 1);
    for (int channel = 0; channel < Image::kChannels; ++channel) {
      if (std::abs(shown.at(channel) - given.at(channel % colours)) > kRounding) {
        return false;
      }
    }
  }
  return true;
}

/// The images of a data set share a few profiles, and a transform takes milliseconds to build.
Transform shared_transform(const StoredImage& stored) {
  constexpr std::size_t kMostKept = 16;
  static std::mutex mutex;
  static std::map<std::tuple<cmsUInt32Number, std::string, std::optional<ColourSpace>>, Transform> kept;
  const cmsUInt32Number layout = layout_of(stored.colours, stored.samples, stored.wide);
  const std::scoped_lock lock(mutex);
  if (kept.size() > kMostKept) {
    kept.clear();
  }
  const auto [entry, added] = kept.try_emplace({layout, std::string(stored.profile), stored.space});
  if (added) {
    const Profile profile = profile_of(stored);
    if (stored.colours > Image::kChannels || !is_srgb(profile, stored.colours)) {
      entry->second = make_transform(profile, layout);
    }
  }
  return entry->second;
}

} // namespace

ProfileTransform transform_to_srgb(const StoredImage& stored) {
  const bool plain = stored.space ? stored.space == ColourSpace() : stored.profile.empty();
  const Transform transform = plain ? nullptr : shared_transform(stored);
  if (!transform) {
    return nullptr;
  }
  return [transform, width = stored.size.width](const std::uint8_t* row, std::uint8_t* rgba) {
    cmsDoTransform(transform.get(), row, rgba, width);
  };
}

} // namespace dt::examples
