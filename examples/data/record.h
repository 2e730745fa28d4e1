#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"
#include "examples/data/digest.h"
#include "examples/images/resize.h"

namespace dt::examples {

/// This is a range of a file's bytes.
struct Extent {
  std::int64_t offset = 0;
  std::int64_t size = 0;
};

/// Holds what check_records learns of an image by decoding it.
struct ImageFacts {
  Digest digest;
  /// It is 0 x 0 for an image that does not decode.
  Size size;
  std::int64_t decoding_bytes = 0;
  /// All its pixels have one colour.
  bool flat = false;
};

/// This says where an image is: a file, or a cell of a table. It holds no pixels, and may be read from several threads.
class ImageRef {
 public:
  explicit ImageRef(const std::filesystem::path& file, Content content = Content::Colour)
      : file_(file.string()), content_(content) {}
  ImageRef(const std::filesystem::path& file, Extent extent, std::string name, Content content)
      : file_(file.string()), extent_(extent), name_(std::move(name)), content_(content) {}

  /// Gives the same file for another use, such as its alpha channel as a mask.
  [[nodiscard]] ImageRef as(Content content) const;

  /// Says how a person finds it.
  [[nodiscard]] std::string name() const;
  [[nodiscard]] Content content() const { return content_; }
  /// Reads the headers alone.
  [[nodiscard]] Size read_size() const;

  /// Gives the upright size. check_records sets it, and the digest that the calls below need.
  [[nodiscard]] Size size() const { return size_; }
  /// Names what load() gives: it changes with the file, the background, the framing and the filter.
  [[nodiscard]] Digest key(const Framing& framing, Filter filter) const;
  /// Reads, decodes and frames it, or in a rehearsal gives a blank. Throws InputError if the file has changed.
  [[nodiscard]] Image load(const Framing& framing, Filter filter) const;

  /// Reads the file once there is memory for it, and gives `use` its contents.
  void with_contents(const std::function<void(std::string_view)>& use) const;
  /// Throws InputError if the file and its pixels take more than a quarter of the memory that limit_memory() was told.
  void require_room(std::int64_t bytes) const;
  /// Decodes the file's contents once there is memory for that, and so learns all facts but the digest.
  [[nodiscard]] ImageFacts examine(std::string_view contents, Colour background) const;
  void set_checked(Digest digest, Size size, Colour background = kWhite);
  /// Tells all images of this process how much host memory it may use.
  static void limit_memory(std::int64_t bytes);

 private:
  [[nodiscard]] Extent extent_in(const InputFile& file) const;

  std::string file_;
  std::optional<Extent> extent_;
  std::string name_; // It is empty for a whole file.
  Content content_;
  Colour background_ = kWhite;
  Size size_;
  Digest digest_;
};

enum class CaptionSource : std::uint8_t {
  /// The caption is a cell of a data set's table.
  Column,
  /// The caption is in a file that is named after the image, such as STEM.txt.
  Files,
  /// The caption is the stem without digits, round brackets and hyphens, and with spaces for underscores.
  FileNames,
  /// The caption is the name of the image's folder, without its repeats.
  FolderNames,
  /// The caption is --instance_prompt.
  Prompt,
};

/// This is one sample of a data set.
struct Record {
  /// Holds the image, then those that lie over it: its conditioning image, its mask.
  std::vector<ImageRef> images;
  /// A sample has no caption, one, or several to choose from.
  std::vector<std::string> captions;
  CaptionSource caption_source = CaptionSource::Column;
  /// An epoch shows the sample so many times.
  std::size_t repeats = 1;
};

} // namespace dt::examples
