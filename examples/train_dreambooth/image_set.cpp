#include "examples/train_dreambooth/image_set.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/support/random.h"

namespace dt::examples {
namespace {

/// Gives the captions that `source` gives the folder's images, by their names. What is wrong with a file is found
/// elsewhere.
std::map<std::string, std::vector<std::string>> captions_from(FolderOptions folder, CaptionSource source) {
  folder.captions = source;
  folder.masks_folder.reset();
  Problems ignored;
  std::map<std::string, std::vector<std::string>> captions;
  for (Record& record : read_image_folder(folder, ignored)) {
    if (!record.captions.empty() && !record.captions[0].empty()) {
      captions[record.images[0].name()] = std::move(record.captions);
    }
  }
  return captions;
}

std::vector<Record> read_folder(const InstanceOptions& options, Problems& problems, Console& console) {
  std::vector<Record> records = read_image_folder(options.folder, problems);
  if (options.captions_from_names) {
    auto from_names = captions_from(options.folder, CaptionSource::FileNames);
    for (Record& record : records) {
      if (record.captions.empty()) {
        record.captions = from_names[record.images[0].name()];
      }
    }
  }
  if (options.folder.captions == CaptionSource::None) {
    if (const std::size_t unread = captions_from(options.folder, CaptionSource::Files).size(); unread > 0) {
      console.say(fmt::format("note: {} of {} images have caption files, which only --external_captions reads.", unread,
                              records.size()));
    }
  }
  return records;
}

/// Gives every size whose sides are allowed and whose area is as near below `resolution` squared as its width permits,
/// each both ways round.
std::vector<Size> bucket_sizes(const BucketOptions& buckets, int resolution) {
  const auto rounded = [&](int side) { return side / buckets.step * buckets.step; };
  std::vector<Size> sizes = {{rounded(resolution), rounded(resolution)}};
  for (int width = rounded(buckets.least + buckets.step - 1); width <= buckets.most; width += buckets.step) {
    const int height = rounded(std::min(buckets.most, resolution * resolution / std::max(width, 1)));
    if (width > 0 && height >= std::max(buckets.least, 1)) {
      sizes.insert(sizes.end(), {{width, height}, {height, width}});
    }
  }
  return sizes;
}

/// Gives the one that crops least.
Size nearest(const std::vector<Size>& sizes, Size image) {
  return *std::ranges::min_element(sizes, {}, [&](Size size) {
    return std::abs(std::log(1.0 * size.width * image.height / size.height / image.width));
  });
}

/// Gives a grey image's mean over each latent, from 0 to 1: [1, height, width].
at::Tensor shrink_mask(const Image& mask, at::IntArrayRef latents) {
  const at::Tensor levels = to_tensor(mask).select(0, 0).add(1).div(2);
  return levels.view({1, latents[1], mask.height / latents[1], latents[2], mask.width / latents[2]}).mean({2, 4});
}

} // namespace

std::vector<Record> read_instances(const InstanceOptions& options, Problems& problems, Console& console) {
  std::vector<Record> records =
      options.dataset ? read_dataset(*options.dataset, problems) : read_folder(options, problems, console);
  std::size_t captioned = 0;
  for (Record& record : records) {
    if (!record.captions.empty()) {
      ++captioned;
    } else if (options.prompt || options.captions_from_names) {
      record.captions = {options.prompt.value_or("")};
    } else {
      problems.push_back(record.images[0].name() +
                         " has no caption. Write one in a .txt file of its name, or give --instance_prompt.");
    }
    if (options.alpha_mask) {
      record.images.push_back(record.images[0].as(Content::Alpha));
    }
  }
  if (options.prompt && (captioned > 0 || options.prompt->empty())) {
    console.say(fmt::format(R"(Images with captions of their own: {}. With --instance_prompt "{}": {}.)", captioned,
                            *options.prompt, records.size() - captioned));
  }
  return records;
}

ImageSet::ImageSet(std::vector<Record> records, const CropOptions& crop, const DiffusionOptions& shared,
                   Pipeline& pipeline)
    : records_(std::move(records)), filter_(shared.filter), pipeline_(pipeline), flips_(crop.flips) {
  const std::vector<Size> sizes = crop.buckets ? bucket_sizes(*crop.buckets, shared.resolution)
                                               : std::vector<Size>{{shared.resolution, shared.resolution}};
  std::vector<FramedImage> framed;
  for (const Record& record : records_) {
    const Size original = record.images[0].size();
    const Framing framing = centred(original, nearest(sizes, original));
    items_.push_back({.framing = framing, .first_caption = pipeline.add_captions(record.captions)});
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

Tensors ImageSet::example(std::size_t image, std::uint64_t seed, const Entries& entries) const {
  const Record& record = records_[image];
  const Item& item = items_[image];
  Random random(seed);
  Tensors row = pipeline_.text(item.first_caption + random.below(record.captions.size()));
  Framing framing = item.framing;
  const auto top = static_cast<int>(random.below(framing.scaled.height - framing.size.height + 1));
  const auto left = static_cast<int>(random.below(framing.scaled.width - framing.size.width + 1));
  framing.flipped = random.uniform() < 0.5 && flips_;

  Noise source(seed);
  const std::vector<std::int64_t> shape = pipeline_.latent_shape(framing.size);
  if (crops_vary_) {
    framing.top = top;
    framing.left = left;
    row["pixels"] = to_tensor(record.images[0].load(framing, filter_));
    row["latent_noise"] = source.normal(shape);
  } else {
    row["clean"] = pipeline_.draw_latents(entries(item.entry + (framing.flipped ? 1 : 0)), source);
  }
  row.merge(pipeline_.family().draw(shape, source));
  row["time_ids"] = time_ids(record.images[0].size(), framing.top, framing.left, framing.size);
  if (record.images.size() > 1) {
    row["mask"] = shrink_mask(record.images[1].load(framing, filter_), shape);
  }
  return row;
}

} // namespace dt::examples
