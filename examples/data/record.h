#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "examples/data/digest.h"
#include "examples/images/resize.h"

namespace dt::examples {

/// Image files that lie inside another file. Safe to use from several threads.
class ImageStore {
 public:
  ImageStore() = default;
  virtual ~ImageStore() = default;
  ImageStore(const ImageStore&) = delete;
  ImageStore& operator=(const ImageStore&) = delete;

  [[nodiscard]] virtual std::string name(std::size_t row) const = 0;
  [[nodiscard]] virtual std::string read(std::size_t row) const = 0;
};

/// Where an image is: a file, or a cell of a table. It holds no pixels, and may be read from several threads.
class ImageRef {
 public:
  explicit ImageRef(const std::filesystem::path& file, Content content = Content::Colour)
      : file_(file.string()), content_(content) {}
  ImageRef(std::shared_ptr<const ImageStore> store, std::size_t row, Content content)
      : store_(std::move(store)), row_(row), content_(content) {}

  /// The same file for another use, such as its alpha channel as a mask.
  [[nodiscard]] ImageRef as(Content content) const;
  [[nodiscard]] Content content() const { return content_; }

  /// How a person finds it.
  [[nodiscard]] std::string name() const;
  /// The file's contents.
  [[nodiscard]] std::string bytes() const;

  /// Upright. Known once check_records has seen it, as is the digest that the calls below need.
  [[nodiscard]] Size size() const { return size_; }
  /// Names what load() gives: it changes with the file, the framing and the filter.
  [[nodiscard]] Digest key(const Framing& framing, Filter filter) const;
  /// Reads, decodes and frames it, or in a rehearsal gives a blank. Throws InputError if the file has changed.
  [[nodiscard]] Image load(const Framing& framing, Filter filter) const;

  /// For check_records.
  void set_checked(Digest digest, Size size);

 private:
  std::string file_;
  std::shared_ptr<const ImageStore> store_;
  std::size_t row_ = 0;
  Content content_;
  Size size_;
  Digest digest_;
};

/// One sample of a data set.
struct Record {
  /// The picture, then those that lie over it: its conditioning image, its mask.
  std::vector<ImageRef> images;
  /// None, one, or several to choose from.
  std::vector<std::string> captions;
};

} // namespace dt::examples
