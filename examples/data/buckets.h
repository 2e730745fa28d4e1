#pragma once

#include <optional>
#include <string>
#include <vector>

#include "examples/images/image.h"

namespace dt::examples {

/// Holds the sides that an aspect-ratio bucket may have.
struct BucketOptions {
  int step = 0;
  int least = 0;
  int most = 0;
};

/// Chooses the size at which each image is trained on.
class Buckets {
 public:
  /// Without `options`, the only size is the square of `resolution`.
  Buckets(const std::optional<BucketOptions>& options, int resolution);

  /// Gives the size that crops least of the image.
  [[nodiscard]] Size nearest(Size image) const;

 private:
  std::vector<Size> sizes_;
};

/// Gives a line that counts the images of each size.
[[nodiscard]] std::string describe_buckets(const std::vector<Size>& sizes);

/// Numbers the sizes in the order in which they first occur, as Task::shape_classes wants them.
[[nodiscard]] std::vector<std::size_t> classes_of(const std::vector<Size>& sizes);

} // namespace dt::examples
