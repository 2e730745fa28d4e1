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

Extent ImageRef::extent_in(const InputFile& file) const {
  return extent_.value_or(Extent{0, file.size()});
}

std::string ImageRef::bytes() const {
  constexpr std::int64_t kMostBytes = 1 << 30;
  const InputFile file(file_);
  const auto [offset, size] = extent_in(file);
  if (size > kMostBytes) {
    throw InputError("the image " + name() + " is larger than the limit of 1 GiB. Scale it down, or leave it out.");
  }
  return file.read(offset, size);
}

Size ImageRef::read_size() const {
  const InputFile file(file_);
  const auto [offset, size] = extent_in(file);
  const std::shared_ptr<void> mapping = file.map(offset, size, /*sparse=*/true);
  return image_size(std::string_view(static_cast<const char*>(mapping.get()), size), name());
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
