#include <cstdio> // jpeglib.h needs FILE.

#include <jpeglib.h>

#include <jerror.h>

#include <array>
#include <cstdlib>
#include <memory>
#include <stdexcept>

#include "dt/errors.h"
#include "examples/images/codecs.h"

namespace dt::examples {
namespace {

using codecs::Decoded;
using codecs::Want;

class JpegReader {
 public:
  JpegReader() {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = fail;
    // Of the flaws that libjpeg reads past, only a missing end matters: it would paint the rest grey.
    errors_.emit_message = [](j_common_ptr jpeg, int /*level*/) {
      if (jpeg->err->msg_code == JWRN_JPEG_EOF) {
        fail(jpeg);
      }
    };
  }
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  Decoded read(std::string_view bytes, Want want) {
    if (!codecs::completes(failure_, [&] {
          read_header(bytes);
          if (want != Want::Header) {
            read_pixels();
          }
        })) {
      throw InputError(std::string("the JPEG data is damaged or of a rare kind (") + message_.data() + ")");
    }
    return std::move(result_);
  }

 private:
  static constexpr int kInks = 4;
  // Encoders write about ten. Each costs a pass over the image, however few bytes it has.
  static constexpr int kMostScans = 100;

  void read_header(std::string_view bytes) {
    jpeg_create_decompress(&jpeg_);
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&jpeg_, TRUE);
    result_.size = codecs::checked_size(jpeg_.image_width, jpeg_.image_height);
    // With several scans, libjpeg keeps every coefficient until the last.
    result_.scratch_bytes = jpeg_has_multiple_scans(&jpeg_) != 0 ? 2 * jpeg_.num_components : 0;
    for (const auto* marker = jpeg_.marker_list; marker != nullptr && result_.exif.empty(); marker = marker->next) {
      const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (data.starts_with("Exif")) {
        result_.exif = data;
      }
    }
  }

  void read_pixels() {
    const bool inks = jpeg_.num_components == kInks;
    jpeg_.out_color_space = inks ? JCS_CMYK : JCS_RGB;
    progress_.progress_monitor = [](j_common_ptr jpeg) {
      if (static_cast<JpegReader*>(jpeg->client_data)->jpeg_.input_scan_number > kMostScans) {
        jpeg->err->msg_code = JERR_BAD_SCAN_SCRIPT;
        jpeg->err->msg_parm.i[0] = kMostScans;
        fail(jpeg);
      }
    };
    jpeg_.progress = &progress_;
    jpeg_start_decompress(&jpeg_);
    Image& image = result_.image;
    image = Image(static_cast<int>(jpeg_.output_width), static_cast<int>(jpeg_.output_height));
    ink_row_.resize(std::size_t{jpeg_.output_width} * kInks);
    for (int y = 0; y < image.height; ++y) {
      JSAMPROW row = inks ? ink_row_.data() : image.at(0, y);
      jpeg_read_scanlines(&jpeg_, &row, 1);
      // CMYK files hold each ink inverted, as the share of the light that it lets through.
      for (int x = 0; inks && x < image.width; ++x, row += kInks) {
        for (int channel = 0; channel < Image::kChannels; ++channel) {
          image.at(x, y)[channel] = static_cast<std::uint8_t>(((row[channel] * row[3]) + 127) / 255);
        }
      }
    }
  }

  [[noreturn]] static void fail(j_common_ptr jpeg) {
    auto* reader = static_cast<JpegReader*>(jpeg->client_data);
    jpeg->err->format_message(jpeg, reader->message_.data());
    std::longjmp(reader->failure_, 1); // NOLINT(cert-err52-cpp,modernize-avoid-setjmp-longjmp): see completes().
  }

  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf failure_{};
  std::array<char, JMSG_LENGTH_MAX> message_{};
  std::vector<std::uint8_t> ink_row_;
  Decoded result_;
};

} // namespace

Decoded codecs::decode_jpeg(std::string_view bytes, Want want) {
  return JpegReader().read(bytes, want);
}

std::string encode_jpeg(const Image& image) {
  struct Writer {
    jpeg_compress_struct jpeg{};
    jpeg_error_mgr errors{};
    std::jmp_buf failure{};
    unsigned char* bytes = nullptr;
    unsigned long size = 0;
  };
  const auto destroy = [](Writer* writer) {
    jpeg_destroy_compress(&writer->jpeg);
    std::free(writer->bytes);
  };
  Writer state;
  const std::unique_ptr<Writer, decltype(destroy)> writer(&state, destroy);
  jpeg_compress_struct& jpeg = writer->jpeg;
  jpeg.err = jpeg_std_error(&writer->errors);
  jpeg.client_data = writer.get();
  writer->errors.error_exit = [](j_common_ptr failed) {
    std::longjmp(static_cast<Writer*>(failed->client_data)->failure, 1); // NOLINT(*-err52-cpp,*-setjmp-longjmp)
  };
  if (!codecs::completes(writer->failure, [&] {
        jpeg_create_compress(&jpeg);
        jpeg_mem_dest(&jpeg, &writer->bytes, &writer->size);
        jpeg.image_width = image.width;
        jpeg.image_height = image.height;
        jpeg.input_components = Image::kChannels;
        jpeg.in_color_space = JCS_RGB;
        jpeg_set_defaults(&jpeg);
        jpeg_start_compress(&jpeg, TRUE);
        for (int y = 0; y < image.height; ++y) {
          auto* row = const_cast<JSAMPROW>(image.at(0, y));
          jpeg_write_scanlines(&jpeg, &row, 1);
        }
        jpeg_finish_compress(&jpeg);
      })) {
    writer->bytes = nullptr; // It may be a buffer that libjpeg has outgrown and freed.
    throw std::runtime_error("cannot encode a JPEG of " + std::to_string(image.width) + " x " +
                             std::to_string(image.height) + " pixels");
  }
  return {writer->bytes, writer->bytes + writer->size};
}

} // namespace dt::examples
