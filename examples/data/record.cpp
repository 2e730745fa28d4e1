#include "examples/data/record.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <stdexcept>

#include "base/text.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/support/byte_limit.h"

namespace dt::examples {
namespace {

constexpr std::int64_t kLargestFile = 1 << 30;
// Images are decoded side by side while they take one part in kUsualShare of the memory, and a larger one alone.
constexpr std::int64_t kUsualShare = 32;
constexpr std::int64_t kLargestShare = 4;

std::atomic<std::int64_t> host_memory = std::numeric_limits<std::int64_t>::max();
// Only a file's contents tell what its pixels need. With one limit for both, threads could wait for each other.
ByteLimit files_in_flight;
ByteLimit pixels_in_flight;

} // namespace

ImageRef ImageRef::as(Content content) const {
  ImageRef other = *this;
  other.content_ = content;
  return other;
}

std::string ImageRef::name() const {
  return extent_ ? name_ : printable(file_);
}

Extent ImageRef::extent_in(const InputFile& file) const {
  return extent_.value_or(Extent{0, file.size()});
}

void ImageRef::limit_memory(std::int64_t bytes) {
  host_memory = bytes;
}

void ImageRef::require_room(std::int64_t bytes) const {
  if (bytes > host_memory / kLargestShare) {
    throw InputError(
        fmt::format("decoding the image {} takes {}, and one image may take a quarter of a rank's {} of host memory. "
                    "Scale it down, leave it out, or raise --host_memory.",
                    name(), format_bytes(bytes), format_bytes(host_memory)));
  }
}

void ImageRef::with_contents(const std::function<void(std::string_view)>& use) const {
  const InputFile file(file_);
  const auto [offset, file_bytes] = extent_in(file);
  if (file_bytes > kLargestFile) {
    throw InputError("the image " + name() + " is larger than the limit of 1 GiB. Scale it down, or leave it out.");
  }
  require_room(file_bytes);
  const ByteLimit::Hold reading(files_in_flight, file_bytes, host_memory / kUsualShare);
  use(file.read(offset, file_bytes));
}

ImageFacts ImageRef::examine(std::string_view contents, Colour background) const {
  ImageFile file(contents, name());
  ImageFacts facts{.size = file.size(), .decoding_bytes = file.decoding_bytes()};
  require_room(std::ssize(contents) + facts.decoding_bytes);
  const ByteLimit::Hold decoding(pixels_in_flight, facts.decoding_bytes, host_memory / kUsualShare);
  const std::vector<std::uint8_t> pixels = std::move(file).decode(Content::Colour, background).pixels;
  facts.flat = std::equal(pixels.begin() + Image::kChannels, pixels.end(), pixels.begin());
  return facts;
}

Size ImageRef::read_size() const {
  const InputFile file(file_);
  const auto [offset, size] = extent_in(file);
  const std::shared_ptr<void> mapping = file.map(offset, size, /*sparse=*/true);
  return ImageFile(std::string_view(static_cast<const char*>(mapping.get()), size), name()).size();
}

Digest ImageRef::key(const Framing& framing, Filter filter) const {
  if (digest_.empty()) {
    throw std::logic_error(name() + " has not been through check_records");
  }
  const auto& [scaled, size, left, top, flipped] = framing;
  return digest_of(fmt::format("{} {} {} {}x{} {}x{}+{}+{} {} {}", digest_, static_cast<int>(content_),
                               fmt::join(background_, ","), scaled.width, scaled.height, size.width, size.height, left,
                               top, flipped, static_cast<int>(filter)));
}

Image ImageRef::load(const Framing& framing, Filter filter) const {
  if (rehearsing()) {
    return {framing.size.width, framing.size.height};
  }
  Image framed;
  with_contents([&](std::string_view contents) {
    if (!digest_.empty() && digest_of(contents) != digest_) {
      throw InputError(name() +
                       " has changed since the run began. Start again, or resume, once it is as it should be.");
    }
    ImageFile file(contents, name());
    const ByteLimit::Hold decoding(pixels_in_flight, file.decoding_bytes(), host_memory / kUsualShare);
    framed = frame(std::move(file).decode(content_, background_), framing, filter);
  });
  return framed;
}

void ImageRef::set_checked(Digest digest, Size size, Colour background) {
  background_ = background;
  digest_ = std::move(digest);
  size_ = size;
}

} // namespace dt::examples
