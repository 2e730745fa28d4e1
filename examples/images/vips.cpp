#include <fmt/format.h>
#include <vips/vips.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "dt/errors.h"
#include "examples/images/stored.h"

namespace dt::examples {
namespace {

template <typename Object>
std::shared_ptr<Object> owned(Object* object) {
  return object == nullptr ? nullptr : std::shared_ptr<Object>(object, g_object_unref);
}

/// Starting libvips loads its plug-ins, so a process that meets no image never does it.
void start_vips() {
  [[maybe_unused]] static const bool started = [] {
    // It warns of flaws that change no pixel, and without the file's name.
    g_log_set_handler("VIPS", G_LOG_LEVEL_WARNING, [](const char*, GLogLevelFlags, const char*, void*) {}, nullptr);
    if (vips_init("dt") != 0) {
      throw std::runtime_error(fmt::format("cannot start libvips: {}", vips_error_buffer()));
    }
    // The callers have a thread for each image, and bound the memory of all. A cached operation would also outlive
    // the bytes that it reads.
    vips_concurrency_set(1);
    vips_cache_set_max(0);
    return true;
  }();
}

/// Says whether the samples are grey, RGB or CMYK, as opposed to Lab or linear light, which libvips converts.
bool has_device_colours(const VipsImage& image) {
  constexpr std::array kSpaces = {VIPS_INTERPRETATION_B_W,      VIPS_INTERPRETATION_GREY16, VIPS_INTERPRETATION_sRGB,
                                  VIPS_INTERPRETATION_RGB,      VIPS_INTERPRETATION_RGB16,  VIPS_INTERPRETATION_CMYK,
                                  VIPS_INTERPRETATION_MULTIBAND};
  return std::ranges::find(kSpaces, image.Type) != kSpaces.end();
}

int number_in(const VipsImage* image, const char* field) {
  int value = 0;
  return vips_image_get_typeof(image, field) != 0 && vips_image_get_int(image, field, &value) == 0 ? value : 0;
}

std::string_view profile_in(const VipsImage* image) {
  const void* data = nullptr;
  std::size_t size = 0;
  if (vips_image_get_typeof(image, VIPS_META_ICC_NAME) != 0) {
    vips_image_get_blob(image, VIPS_META_ICC_NAME, &data, &size);
  }
  return {static_cast<const char*>(data), size};
}

/// A camera that is set to Adobe RGB embeds no profile, and says so only by this mark in its EXIF data.
std::optional<ColourSpace> exif_colour_space(const VipsImage* image) {
  constexpr const char* kField = "exif-ifd4-InteroperabilityIndex";
  const char* mark = "";
  if (vips_image_get_typeof(image, kField) == 0 || vips_image_get_string(image, kField, &mark) != 0 ||
      !std::string_view(mark).starts_with("R03")) {
    return std::nullopt;
  }
  return ColourSpace{{0.3127, 0.329, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06}, Curve::Power, 2.2};
}

std::string encode(const Image& image, const char* suffix) {
  start_vips();
  const auto pixels = owned(vips_image_new_from_memory(image.pixels.data(), image.pixels.size(), image.width,
                                                       image.height, Image::kChannels, VIPS_FORMAT_UCHAR));
  void* data = nullptr;
  std::size_t size = 0;
  if (!pixels || vips_image_write_to_buffer(pixels.get(), suffix, &data, &size, nullptr) != 0) {
    throw std::runtime_error(fmt::format("cannot encode an image of {} x {} pixels", image.width, image.height));
  }
  const std::unique_ptr<void, decltype(&g_free)> buffer(data, g_free);
  return {static_cast<const char*>(data), size};
}

} // namespace

StoredImage open_with_vips(std::string_view bytes, const char* loader, std::string_view format) {
  start_vips();
  // All threads share libvips' own messages, so one of those could be about another file.
  const auto require = [format](int status) {
    if (status != 0) {
      throw InputError(fmt::format("its {} data is damaged, cut short or of a kind that libvips cannot read", format));
    }
  };
  const auto source = owned(vips_source_new_from_memory(bytes.data(), bytes.size()));
  VipsImage* made = nullptr;
  require(
      vips_call(loader, source.get(), &made, "access", VIPS_ACCESS_SEQUENTIAL, "fail_on", VIPS_FAIL_ON_ERROR, nullptr));
  std::shared_ptr<VipsImage> image = owned(made);
  StoredImage stored{.size = checked_size(image->Xsize, image->Ysize),
                     .orientation = static_cast<std::uint64_t>(vips_image_get_orientation(made))};
  if (const int white = number_in(made, "ppm-max-value"); white > 1 && white != UINT8_MAX && white != UINT16_MAX) {
    require(vips_linear1(image.get(), &made, 255.0 / white, 0.5, "uchar", TRUE, nullptr));
    image = owned(made);
  }
  if (has_device_colours(*image)) {
    stored.profile = profile_in(made);
    stored.space = stored.profile.empty() ? exif_colour_space(made) : std::nullopt;
  } else {
    require(vips_colourspace(image.get(), &made, VIPS_INTERPRETATION_sRGB, nullptr));
    image = owned(made);
  }
  stored.wide = image->BandFmt == VIPS_FORMAT_USHORT;
  if (!stored.wide && image->BandFmt != VIPS_FORMAT_UCHAR) {
    throw InputError("its samples are not 8 or 16 bits, so nothing says which value is white");
  }
  stored.samples = image->Bands;
  stored.colours = image->Bands < 3 ? 1 : image->Bands > 3 && image->Type == VIPS_INTERPRETATION_CMYK ? 4 : 3;
  require(stored.samples > stored.colours + 4 ? -1 : 0); // The caller's bound on memory counts on few samples.
  // An interlaced PNG is whole only after its last pass, and libjpeg keeps every coefficient until the last scan.
  if (number_in(made, "interlaced") != 0 || number_in(made, "jpeg-multiscan") != 0) {
    stored.scratch_bytes = 2 * stored.samples;
  }

  // A region is computed on the calling thread, which costs a small image far less than libvips' pool would.
  stored.row = [require, image, region = std::shared_ptr<VipsRegion>()](int y) mutable -> const std::uint8_t* {
    constexpr int kStripRows = 16;
    if (y == 0) {
      region = owned(vips_region_new(image.get()));
    }
    if (y % kStripRows == 0) {
      const VipsRect strip{0, y, image->Xsize, std::min(kStripRows, image->Ysize - y)};
      require(region ? vips_region_prepare(region.get(), &strip) : -1);
    }
    return VIPS_REGION_ADDR(region.get(), 0, y);
  };
  return stored;
}

std::string encode_png(const Image& image) {
  return encode(image, ".png[strip]");
}

std::string encode_jpeg(const Image& image) {
  return encode(image, ".jpg[Q=75]");
}

} // namespace dt::examples
