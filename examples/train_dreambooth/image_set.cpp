#include "examples/train_dreambooth/image_set.h"

#include <algorithm>

#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/support/random.h"

namespace dt::examples {
namespace {

// This stream of a draw's seed says whether its caption is dropped.
constexpr std::uint64_t kCaptionDropoutStream = 6;

/// Gives a grey image's mean over each latent, from 0 to 1: [1, height, width].
at::Tensor shrink_mask(const Image& mask, at::IntArrayRef latents) {
  const at::Tensor levels = to_tensor(mask).select(0, 0).add(1).div(2);
  return levels.view({1, latents[1], mask.height / latents[1], latents[2], mask.width / latents[2]}).mean({2, 4});
}

} // namespace

ImageSet::ImageSet(std::span<const Record> records, const CropOptions& crop, const Buckets& buckets,
                   bool varies_captions, const DiffusionOptions& shared, Pipeline& pipeline)
    : records_(records),
      filter_(shared.filter),
      pipeline_(pipeline),
      flips_(crop.flips),
      varies_captions_(varies_captions) {
  std::vector<FramedImage> framed;
  for (const Record& record : records_) {
    const Size original = record.images[0].size();
    const Framing framing = centred(original, buckets.nearest(original));
    items_.push_back({.framing = framing,
                      .first_caption = varies_captions ? pipeline.add_trained_captions(record.captions)
                                                       : pipeline.add_captions(record.captions)});
    crops_vary_ = crops_vary_ || (!crop.centred && framing.scaled != framing.size);
    framed.push_back({&record.images.front(), framing});
  }
  pipeline.note_poor_framings(framed);
}

void ImageSet::require_unmasked_pixels() const {
  for (std::size_t i = 0; i < items_.size(); ++i) {
    if (records_[i].images.size() == 1 || rehearsing()) {
      return;
    }
    const Framing& middle = items_[i].framing;
    const Image mask =
        records_[i].images[1].load(crops_vary_ ? Framing{middle.scaled, middle.scaled} : middle, filter_);
    if (std::ranges::any_of(mask.pixels, [](std::uint8_t level) { return level != 0; })) {
      return;
    }
  }
  throw InputError(
      "every mask is black or transparent all over its crop, so nothing would be learnt from the images. Paint white "
      "what should count, or train without masks.");
}

bool ImageSet::masks_hide_pixels(std::size_t most) const {
  const std::size_t count = std::min(most, items_.size());
  for (std::size_t turn = 0; turn < count; ++turn) {
    const std::size_t i = turn * items_.size() / count;
    const Size whole = items_[i].framing.scaled;
    if (records_[i].images.size() > 1 &&
        std::ranges::min(records_[i].images[1].load({whole, whole}, filter_).pixels) < UINT8_MAX) {
      return true;
    }
  }
  return false;
}

void ImageSet::list_for_encoding(std::vector<FramedImage>& images) {
  for (std::size_t i = 0; i < items_.size() && !crops_vary_; ++i) {
    items_[i].entry = images.size();
    images.push_back({&records_[i].images.front(), items_[i].framing});
    if (flips_) {
      images.push_back(images.back());
      images.back().framing.flipped = true;
    }
  }
}

Tensors ImageSet::row_of(std::size_t image, std::uint64_t seed, const Entries& entries, std::optional<double> level,
                         bool decodes) const {
  const Record& record = records_[image];
  const Item& item = items_[image];
  Random random(seed);
  const std::size_t caption = item.first_caption + random.below(record.captions.size());
  const double chance = Random(derive_seed(seed, kCaptionDropoutStream)).uniform();
  Tensors row = varies_captions_ ? pipeline_.drawn_text(caption, chance, seed) : pipeline_.text(caption);
  Framing framing = item.framing;
  const auto top = static_cast<int>(random.below(framing.scaled.height - framing.size.height + 1));
  const auto left = static_cast<int>(random.below(framing.scaled.width - framing.size.width + 1));
  framing.flipped = random.uniform() < 0.5 && flips_;

  Noise source(seed);
  const std::vector<std::int64_t> shape = pipeline_.latent_shape(framing.size);
  if (crops_vary_) {
    framing.top = top;
    framing.left = left;
    if (decodes) {
      row["pixels"] = to_tensor(record.images[0].load(framing, filter_));
    }
    row["latent_noise"] = source.normal(shape);
  } else {
    row["clean"] = pipeline_.draw_latents(entries(item.entry + (framing.flipped ? 1 : 0)), source);
  }
  row.merge(pipeline_.family().draw(shape, source, level));
  row["time_ids"] = time_ids(record.images[0].size(), framing.top, framing.left, framing.size);
  if (decodes && record.images.size() > 1) {
    row["mask"] = shrink_mask(record.images[1].load(framing, filter_), shape);
  }
  return row;
}

} // namespace dt::examples
