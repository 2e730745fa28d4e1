#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "examples/diffusion/pipeline.h"
#include "examples/train_dreambooth/options.h"

namespace dt::examples {

/// These are images that are drawn alike: the subject's, those that are held out, or the class images.
///
/// If any has room for its crop to vary, all go through the VAE in their step, since a batch holds one kind of row.
/// Otherwise all come from the cache.
class ImageSet {
 public:
  /// `records` have been checked, and outlive the set. Adds their captions to `pipeline`, and varies them at each use
  /// if `varies_captions`.
  ImageSet(std::span<const Record> records, const CropOptions& crop, const Buckets& buckets, bool varies_captions,
           const DiffusionOptions& shared, Pipeline& pipeline);

  [[nodiscard]] std::size_t count() const { return records_.size(); }
  [[nodiscard]] const Record& record(std::size_t image) const { return records_[image]; }
  /// Gives the size that the image has in its steps.
  [[nodiscard]] Size size(std::size_t image) const { return items_[image].framing.size; }
  [[nodiscard]] bool crops_vary() const { return crops_vary_; }

  /// Throws InputError if the masks leave nothing of any image.
  void require_unmasked_pixels() const;
  /// Says whether a mask hides anything, among at most `most` that are spread over the set, since each is decoded.
  [[nodiscard]] bool masks_hide_pixels(std::size_t most) const;
  /// Appends those that belong in the cache.
  void list_for_encoding(std::vector<FramedImage>& images);

  /// Gives one row, with all of its draws. It holds the "clean" latents, from `entries`, which the listed images gave;
  /// or, if crops vary, the "pixels" and the "latent_noise" to make them from. Family::draw takes the `level`.
  [[nodiscard]] Tensors example(std::size_t image, std::uint64_t seed, const Entries& entries,
                                std::optional<double> level = {}) const {
    return row_of(image, seed, entries, level, /*decodes=*/true);
  }
  /// Gives the same row without what would have to be decoded, which is the "pixels" and the "mask".
  [[nodiscard]] Tensors draws(std::size_t image, std::uint64_t seed, const Entries& entries) const {
    return row_of(image, seed, entries, std::nullopt, /*decodes=*/false);
  }

 private:
  [[nodiscard]] Tensors row_of(std::size_t image, std::uint64_t seed, const Entries& entries,
                               std::optional<double> level, bool decodes) const;

  struct Item {
    /// The window is centred.
    Framing framing;
    std::size_t first_caption = 0;
    /// With flips, the mirrored one follows it.
    std::size_t entry = 0;
  };

  std::span<const Record> records_;
  std::vector<Item> items_;
  Filter filter_;
  const Pipeline& pipeline_;
  bool flips_;
  bool varies_captions_;
  bool crops_vary_ = false;
};

} // namespace dt::examples
