#include "examples/diffusion/data_flags.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>

#include "base/text.h"
#include "examples/training/options.h"

namespace dt::examples {
namespace {

constexpr int kLargestSide = 16384;

int side_in(std::string_view text, const Flags& flags) {
  text = trimmed(text);
  int side = 0;
  if (std::from_chars(text.begin(), text.end(), side).ptr != text.end() || side < 1 || side > kLargestSide) {
    Flags::refuse("resolution", fmt::format(R"(must be a whole number from 1 to {}, such as 512, not "{}".)",
                                            kLargestSide, printable(flags.text("resolution"))));
  }
  return side;
}

} // namespace

FlagGroup image_flags(FlagGroup group) {
  return group.text("dataset_name", "DATA", nullptr, "a data set's folder or Hub id")
      .text("dataset_config_name", "NAME", nullptr, "which of that data set's configurations")
      .text("image_column", "NAME", "image", "the column of the images")
      .integer("repeats", 1, "how often an epoch shows each image, times the repeats in its folder's name")
      .text("resolution", "N", nullptr, "the side of the square that images are scaled and cropped to")
      .text("image_interpolation_mode", "NAME", nullptr,
            "lanczos, bicubic, hamming, bilinear, box, nearest or nearest_exact")
      .text("background_color", "COLOR", "white", "what transparent pixels show: a name, #RRGGBB or R,G,B")
      .toggle("enable_bucket", "keep each image's proportions, at about the area of --resolution squared")
      .integer("bucket_reso_steps", 64, "a bucket's sides are multiples of this")
      .integer("min_bucket_reso", {}, "its shortest side; by default half of --resolution")
      .integer("max_bucket_reso", {}, "its longest side; by default twice --resolution");
}

FlagGroup caption_flags() {
  return FlagGroup("Captions")
      .text("instance_prompt", "TEXT", nullptr,
            "the caption of every image that has no other, and what [trigger] means")
      .text("caption_extension", "END", nullptr, "read caption files with this ending, such as .tags")
      .text("caption_prefix", "TEXT", nullptr, "words to put before every caption")
      .text("caption_suffix", "TEXT", nullptr, "words to put after every caption")
      .toggle("enable_wildcard",
              "at each use, draw one of a caption's lines, and one alternative of each pair of braces")
      .toggle("shuffle_caption", "at each use, shuffle a caption's tags, which are its parts between commas")
      .number("caption_tag_dropout_rate", 0, "the chance that a use leaves a tag out")
      .integer("keep_tokens", 0, "so many tags stay first, and are never left out")
      .number("caption_dropout_rate", 0, "the chance that a sample is shown with an empty caption")
      .integer("tokenizer_max_length", {},
               "CLIP tokens of a caption: up to 77, the default, or in chunks 152, 227, ...")
      .integer("clip_skip", 1, "SD 1 and SD 2: read CLIP's last layer at 1, the one before it at 2, and so on")
      .integer("max_sequence_length", 512, "FLUX: T5 tokens of a caption, padding included");
}

int read_resolution(const Flags& flags) {
  const std::string text = flags.text("resolution");
  const std::size_t gap = text.find_first_of(",xX");
  const int width = side_in(std::string_view(text).substr(0, gap), flags);
  const int height = gap == std::string::npos ? width : side_in(std::string_view(text).substr(gap + 1), flags);
  if (width != height) {
    constexpr int kUsualStep = 64;
    const int side = std::max(static_cast<int>(std::sqrt(1.0 * width * height)) / kUsualStep, 1) * kUsualStep;
    Flags::refuse("resolution", fmt::format("is the side of a square, so it cannot be {}. To keep each image's "
                                            "proportions at about that area, pass --resolution {} --enable_bucket.",
                                            text, side));
  }
  return width;
}

std::optional<BucketOptions> read_buckets(Flags& flags, int resolution) {
  if (!flags.given("enable_bucket")) {
    flags.unneeded({"bucket_reso_steps", "min_bucket_reso", "max_bucket_reso"}, "there is no --enable_bucket");
    return std::nullopt;
  }
  const auto side = [&](const char* name, int fallback, int least, std::int64_t most) {
    return flags.has(name) ? static_cast<int>(flags.integer(name, least, most)) : fallback;
  };
  return BucketOptions{.step = side("bucket_reso_steps", 0, 1, resolution),
                       .least = side("min_bucket_reso", resolution / 2, 1, resolution),
                       .most = side("max_bucket_reso", 2 * resolution, resolution, kLargestSide)};
}

CaptionOptions read_caption_options(Flags& flags) {
  CaptionOptions options{.prefix = flags.text("caption_prefix"),
                         .suffix = flags.text("caption_suffix"),
                         .wildcards = flags.given("enable_wildcard"),
                         .shuffle = flags.given("shuffle_caption"),
                         .tag_dropout = flags.number("caption_tag_dropout_rate", 0, 1),
                         .kept_tags = static_cast<std::size_t>(flags.integer("keep_tokens", 0)),
                         .dropout = flags.number("caption_dropout_rate", 0, 1)};
  if (flags.has("instance_prompt")) {
    options.prompt = flags.text("instance_prompt");
  }
  if (!options.shuffle && options.tag_dropout == 0) {
    flags.unneeded("keep_tokens", "only --shuffle_caption and --caption_tag_dropout_rate move or drop tags");
  }
  return options;
}

SampleOptions read_sample_options(Flags& flags) {
  const auto seed = [&](const char* name) {
    return static_cast<std::uint64_t>(flags.integer(name, 0, std::numeric_limits<std::int64_t>::max()));
  };
  SampleOptions options{.repeats = static_cast<std::size_t>(flags.integer("repeats", 1, 100'000)),
                        .seed = seed("seed"),
                        .held_out_share = flags.number("validation_split", 0, 1),
                        .held_out_seed = seed(flags.has("validation_seed") ? "validation_seed" : "seed")};
  if (options.held_out_share == 0) {
    flags.unneeded({"validation_seed", "validate_every_n_steps", "validate_every_n_epochs"},
                   "there is no --validation_split");
  }
  if (!flags.has("dataset_name")) {
    flags.unneeded("dataset_config_name", "there is no --dataset_name");
  }
  return options;
}

DatasetOptions read_dataset_options(const Flags& flags, const std::string& source) {
  return {.source = flags.path(source),
          .image_columns = {read_column(flags, "image_column")},
          .caption_column = read_column(flags, "caption_column"),
          .caption_extension = flags.text("caption_extension"),
          .config_name = flags.text("dataset_config_name"),
          .hub = read_hub_options(flags),
          .cache_dir = read_cache_dir(flags)};
}

Column read_column(const Flags& flags, const std::string& name, Content content) {
  return {flags.text(name), "--" + name, content};
}

FolderOptions read_folder_options(const Flags& flags, const std::string& source, std::vector<CaptionSource> captions) {
  if (flags.text("instance_prompt").empty()) {
    captions.push_back(CaptionSource::FolderNames);
  }
  return {.folder = flags.path(source),
          .flag = "--" + source,
          .captions = std::move(captions),
          .caption_extension = flags.text("caption_extension")};
}

} // namespace dt::examples
