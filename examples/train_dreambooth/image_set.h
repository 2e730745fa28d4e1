#pragma once

#include <cstdint>
#include <vector>

#include "examples/diffusion/pipeline.h"
#include "examples/train_dreambooth/options.h"

namespace dt::examples {

/// Holds the subject's images, each with a caption, and with its mask second if the loss has one.
[[nodiscard]] std::vector<Record> read_instances(const InstanceOptions& options, Problems& problems, Console& console);

/// These are images that are drawn alike: the subject's, or the class images.
///
/// If any has room for its crop to vary, all go through the VAE in their step, since a batch holds one kind of row.
/// Otherwise all come from the cache.
class ImageSet {
 public:
  /// `records` have been checked. Adds their captions to `pipeline`.
  ImageSet(std::vector<Record> records, const CropOptions& crop, const DiffusionOptions& shared, Pipeline& pipeline);

  [[nodiscard]] std::size_t count() const { return records_.size(); }
  [[nodiscard]] const Record& record(std::size_t image) const { return records_[image]; }
  [[nodiscard]] const std::vector<Record>& records() const { return records_; }
  /// Gives the size that the image has in its steps.
  [[nodiscard]] Size size(std::size_t image) const { return items_[image].framing.size; }
  [[nodiscard]] bool crops_vary() const { return crops_vary_; }

  /// Throws InputError if the masks leave nothing of any image.
  void require_unmasked_pixels() const;
  /// Appends those that belong in the cache.
  void list_for_encoding(std::vector<FramedImage>& images);

  /// Gives one row, with all of its draws. It holds the "clean" latents, from `entries`, which the listed images gave;
  /// or, if crops vary, the "pixels" and the "latent_noise" to make them from.
  [[nodiscard]] Tensors example(std::size_t image, std::uint64_t seed, const Entries& entries) const;

 private:
  struct Item {
    /// The window is centred.
    Framing framing;
    std::size_t first_caption = 0;
    /// With flips, the mirrored one follows it.
    std::size_t entry = 0;
  };

  std::vector<Record> records_;
  std::vector<Item> items_;
  Filter filter_;
  const Pipeline& pipeline_;
  bool flips_;
  bool crops_vary_ = false;
};

} // namespace dt::examples
