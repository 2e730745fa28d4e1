#pragma once

#include <optional>
#include <string>

#include "examples/data/buckets.h"
#include "examples/support/flags.h"
#include "examples/training/samples.h"

// These functions declare and read the flags for images and captions that both trainers have.
namespace dt::examples {

/// Continues a group with the flags for data sets, sizes and repeats.
[[nodiscard]] FlagGroup image_flags(FlagGroup group);
/// Gives the group of flags for captions, which a program continues with its own.
[[nodiscard]] FlagGroup caption_flags();

/// Takes "512", and kohya's "512,512".
[[nodiscard]] int read_resolution(const Flags& flags);
[[nodiscard]] std::optional<BucketOptions> read_buckets(Flags& flags, int resolution);
[[nodiscard]] CaptionOptions read_caption_options(Flags& flags);

/// Gives all but the source of the samples. --seed must have a value.
[[nodiscard]] SampleOptions read_sample_options(Flags& flags);
/// Gives the data set that the flag `source` names, with --image_column and --caption_column.
[[nodiscard]] DatasetOptions read_dataset_options(const Flags& flags, const std::string& source);
[[nodiscard]] Column read_column(const Flags& flags, const std::string& name, Content content = Content::Colour);
/// Gives the folder that the flag `source` names. Its subfolders' names are captions unless there is an
/// --instance_prompt, and come after the `captions`.
[[nodiscard]] FolderOptions read_folder_options(const Flags& flags, const std::string& source,
                                                std::vector<CaptionSource> captions);

} // namespace dt::examples
