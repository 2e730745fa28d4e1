#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "examples/data/captions.h"
#include "examples/data/dataset.h"
#include "examples/data/folder.h"

namespace dt::examples {

/// This says where a run's samples come from, and which of them it trains on.
struct SampleOptions {
  /// Without it, `folder` holds the images.
  std::optional<DatasetOptions> dataset;
  FolderOptions folder;
  /// Multiplies each record's own repeats.
  std::size_t repeats = 1;
  /// Only so many records are kept, which `seed` chooses.
  std::optional<std::size_t> most;
  std::uint64_t seed = 0;
  /// This share of the records is never trained on, and `held_out_seed` chooses them.
  double held_out_share = 0;
  std::uint64_t held_out_seed = 0;
};

struct Samples {
  /// Each record has at least one caption.
  std::vector<Record> trained;
  std::vector<Record> held_out;
  /// Holds, for each sample of an epoch, the place of its record in `trained`.
  std::vector<std::size_t> epoch;
  /// These lines tell the user how many images there are, and where their captions come from.
  std::vector<std::string> description;
};

/// Opens no image: see check_records. Throws InputError for what spoils all samples.
[[nodiscard]] Samples read_samples(const SampleOptions& options, const CaptionOptions& captions, Problems& problems,
                                   Notes& notes);

} // namespace dt::examples
