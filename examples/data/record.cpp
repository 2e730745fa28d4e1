#include "examples/data/record.h"

#include <fmt/format.h>

#include <stdexcept>

#include "base/text.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"

namespace dt::examples {

ImageRef ImageRef::as(Content content) const {
  ImageRef other = *this;
  other.content_ = content;
  return other;
}

std::string ImageRef::name() const {
  return extent_ ? name_ : printable(file_);
}

FilePart ImageRef::open() const {
  return extent_ ? FilePart(file_, extent_->offset, extent_->size) : FilePart(file_);
}

std::string ImageRef::bytes() const {
  constexpr std::uint64_t kMostBytes = 1 << 30;
  const FilePart file = open();
  if (file.size() > kMostBytes) {
    throw InputError("the image " + name() + " is larger than the limit of 1 GiB. Scale it down, or leave it out.");
  }
  return file.read(kMostBytes);
}

Size ImageRef::read_size() const {
  return image_size(open().view(), name());
}

Digest ImageRef::key(const Framing& framing, Filter filter) const {
  if (digest_.empty()) {
    throw std::logic_error(name() + " has not been through check_records");
  }
  const auto& [scaled, size, left, top, flipped] = framing;
  return digest_of(fmt::format("{} {} {}x{} {}x{}+{}+{} {} {}", digest_, static_cast<int>(content_), scaled.width,
                               scaled.height, size.width, size.height, left, top, flipped, static_cast<int>(filter)));
}

Image ImageRef::load(const Framing& framing, Filter filter) const {
  if (rehearsing()) {
    return {framing.size.width, framing.size.height};
  }
  const std::string contents = bytes();
  if (!digest_.empty() && digest_of(contents) != digest_) {
    throw InputError(name() + " has changed since the run began. Start again, or resume, once it is as it should be.");
  }
  return frame(decode_image(contents, name(), content_), framing, filter);
}

void ImageRef::set_checked(Digest digest, Size size) {
  digest_ = std::move(digest);
  size_ = size;
}

} // namespace dt::examples
