#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>

#include "dt/errors.h"
#include "examples/images/codecs.h"

namespace dt::examples::codecs {

Decoded decode_webp(std::string_view bytes, Want want) {
  constexpr const char* kDamaged = "the WebP data is damaged or cut short";
  const WebPData data{reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
  int width = 0;
  int height = 0;
  if (WebPGetInfo(data.bytes, data.size, &width, &height) == 0) {
    throw InputError(kDamaged);
  }
  // libwebp keeps two canvases of four bytes a pixel, and a third while it decodes lossless data.
  Decoded result{.size = checked_size(width, height), .scratch_bytes = 12};
  const std::unique_ptr<WebPDemuxer, decltype(&WebPDemuxDelete)> chunks(WebPDemux(&data), WebPDemuxDelete);
  if (!chunks || WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_WIDTH) != static_cast<std::uint32_t>(width) ||
      WebPDemuxGetI(chunks.get(), WEBP_FF_CANVAS_HEIGHT) != static_cast<std::uint32_t>(height)) {
    throw InputError(kDamaged);
  }
  WebPChunkIterator exif{};
  if (WebPDemuxGetChunk(chunks.get(), "EXIF", 1, &exif) != 0) {
    result.exif.assign(exif.chunk.bytes, exif.chunk.bytes + exif.chunk.size);
    WebPDemuxReleaseChunkIterator(&exif);
  }
  if (want == Want::Header) {
    return result;
  }

  // The animation decoder reads still images too, and gives an animation's first frame.
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(WebPAnimDecoderNew(&data, nullptr),
                                                                                   WebPAnimDecoderDelete);
  std::uint8_t* rgba = nullptr;
  int timestamp = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &rgba, &timestamp) == 0) {
    throw InputError(kDamaged);
  }
  result.allocate(want == Want::ColourAndAlpha);
  for (int y = 0; y < height; ++y) {
    result.set_row(y, rgba + (std::size_t{4} * width * y));
  }
  return result;
}

} // namespace dt::examples::codecs
