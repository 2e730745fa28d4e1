#include <png.h>

#include <cstring>
#include <new>
#include <stdexcept>

#include "dt/errors.h"
#include "examples/images/codecs.h"

namespace dt::examples {
namespace {

/// EXIF data may follow the pixels, where libpng gets only by decoding them.
std::string_view find_exif(std::string_view bytes) {
  constexpr std::uint64_t kFrameBytes = 12; // This is a chunk's length, type and checksum.
  const codecs::Numbers numbers{bytes, /*big_endian=*/true};
  for (std::uint64_t chunk = 8; chunk + kFrameBytes <= bytes.size(); chunk += kFrameBytes + numbers.at(chunk, 4)) {
    const std::string_view type = bytes.substr(chunk + 4, 4);
    if (type == "eXIf" || type == "IEND") {
      return bytes.substr(chunk + 8, numbers.at(chunk, 4));
    }
  }
  return {};
}

class PngReader {
 public:
  explicit PngReader(std::string_view bytes)
      : unread_(bytes),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, png_const_charp) {})),
        info_(png_create_info_struct(png_)) {
    if (info_ == nullptr) {
      png_destroy_read_struct(&png_, nullptr, nullptr);
      throw std::bad_alloc();
    }
    png_set_read_fn(png_, this, supply);
  }
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;

  codecs::Decoded read(codecs::Want want) {
    codecs::Decoded result{.exif = std::string(find_exif(unread_))};
    if (!codecs::completes(png_jmpbuf(png_), [&] {
          read_header(result);
          if (want != codecs::Want::Header) {
            read_pixels(result, want == codecs::Want::ColourAndAlpha);
          }
        })) {
      throw InputError("the PNG data is damaged (" + error_ + ")");
    }
    return result;
  }

 private:
  void read_header(codecs::Decoded& result) {
    // Text and colour profiles are passed over, and so never inflated.
    png_set_keep_unknown_chunks(png_, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
    png_read_info(png_, info_);
    result.size = codecs::checked_size(png_get_image_width(png_, info_), png_get_image_height(png_, info_));
  }

  void read_pixels(codecs::Decoded& result, bool with_alpha) {
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_gray_to_rgb(png_);
    if (with_alpha) {
      png_set_add_alpha(png_, 0xff, PNG_FILLER_AFTER);
    } else {
      png_set_strip_alpha(png_);
    }
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    result.allocate(with_alpha);
    rgba_.resize(result.alpha.size() * 4);
    const auto rgba_row = [&](int y) { return &rgba_[std::size_t{4} * result.size.width * y]; };
    for (int pass = 0; pass < passes; ++pass) {
      for (int y = 0; y < result.size.height; ++y) {
        png_read_row(png_, with_alpha ? rgba_row(y) : result.image.at(0, y), nullptr);
      }
    }
    for (int y = 0; with_alpha && y < result.size.height; ++y) {
      result.set_row(y, rgba_row(y));
    }
  }

  static void supply(png_structp png, png_bytep target, std::size_t size) {
    std::string_view& unread = static_cast<PngReader*>(png_get_io_ptr(png))->unread_;
    if (size > unread.size()) {
      png_error(png, "the file is cut short");
    }
    std::memcpy(target, unread.data(), size);
    unread.remove_prefix(size);
  }

  static void fail(png_structp png, png_const_charp message) {
    static_cast<PngReader*>(png_get_error_ptr(png))->error_ = message;
    png_longjmp(png, 1);
  }

  std::string_view unread_;
  std::string error_;
  std::vector<std::uint8_t> rgba_;
  png_structp png_;
  png_infop info_;
};

} // namespace

codecs::Decoded codecs::decode_png(std::string_view bytes, Want want) {
  return PngReader(bytes).read(want);
}

std::string encode_png(const Image& image) {
  png_image png{.version = PNG_IMAGE_VERSION,
                .width = static_cast<png_uint_32>(image.width),
                .height = static_cast<png_uint_32>(image.height),
                .format = PNG_FORMAT_RGB};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&png, bytes.data(), &size, 0, image.pixels.data(), 0, nullptr) == 0) {
    throw std::runtime_error(std::string("cannot encode a PNG: ") + png.message);
  }
  bytes.resize(size);
  return bytes;
}

} // namespace dt::examples
