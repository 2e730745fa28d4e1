// libvips would build a transform anew for each image, and move the levels of an sRGB file by rounding. So this calls
// Little CMS, which libvips itself uses.

#include <lcms2.h>

#include <array>
#include <cstdlib>
#include <map>
#include <mutex>

#include "examples/images/stored.h"

namespace dt::examples {
namespace {

using Transform = std::shared_ptr<void>;

cmsUInt32Number layout_of(int colours, int samples, bool wide) {
  const int space = colours == 1 ? PT_GRAY : colours == 3 ? PT_RGB : PT_CMYK;
  return COLORSPACE_SH(space) | CHANNELS_SH(colours) | EXTRA_SH(samples - colours) | BYTES_SH(wide ? 2 : 1);
}

Transform make_transform(std::string_view profile, cmsUInt32Number layout) {
  using Profile = std::unique_ptr<void, decltype(&cmsCloseProfile)>;
  const Profile source(cmsOpenProfileFromMem(profile.data(), profile.size()), cmsCloseProfile);
  const Profile srgb(cmsCreate_sRGBProfile(), cmsCloseProfile);
  void* made =
      source ? cmsCreateTransform(source.get(), layout, srgb.get(), TYPE_RGBA_8, INTENT_PERCEPTUAL, 0) : nullptr;
  return made == nullptr ? nullptr : Transform(made, cmsDeleteTransform);
}

/// sRGB has many profiles, which differ in their rounding. So one is known by what it does to a grid of colours.
bool is_srgb(std::string_view profile, int colours) {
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
  static std::map<std::pair<cmsUInt32Number, std::string>, Transform> kept;
  const cmsUInt32Number layout = layout_of(stored.colours, stored.samples, stored.wide);
  const std::scoped_lock lock(mutex);
  if (kept.size() > kMostKept) {
    kept.clear();
  }
  const auto [entry, added] = kept.try_emplace({layout, std::string(stored.profile)});
  if (added && (stored.colours > Image::kChannels || !is_srgb(stored.profile, stored.colours))) {
    entry->second = make_transform(stored.profile, layout);
  }
  return entry->second;
}

} // namespace

ProfileTransform transform_to_srgb(const StoredImage& stored) {
  const Transform transform = stored.profile.empty() ? nullptr : shared_transform(stored);
  if (!transform) {
    return nullptr;
  }
  return [transform, width = stored.size.width](const std::uint8_t* row, std::uint8_t* rgba) {
    cmsDoTransform(transform.get(), row, rgba, width);
  };
}

} // namespace dt::examples
