#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "dt/engine.h"
#include "examples/data/problems.h"
#include "examples/data/record.h"
#include "examples/support/console.h"

namespace dt::examples {

struct CheckOptions {
  int threads = 1;
  /// Remembers which contents decode, so that a later start only hashes them.
  std::filesystem::path cache_dir;
  /// Takes a report that is too long for the screen.
  std::filesystem::path output_dir;
  /// This says whether tensors' shapes follow the images' sizes, as with buckets. If not, a rehearsal opens no image,
  /// and gives each a made-up size.
  bool sizes_shape_tensors = false;
  /// Transparent pixels show this colour.
  Colour background = kWhite;
};

/// Collective. Decodes every image, and leaves its size and digest in it. Throws one InputError, on every rank, that
/// lists all that do not decode and all of `problems`. Notes pairs whose proportions differ, and images of one colour.
///
/// Each machine checks its own copy, shared among its ranks. A rehearsal reads headers at most.
void check_records(Engine& engine, Console& console, const std::vector<std::span<Record>>& lists, Problems problems,
                   const CheckOptions& options);

} // namespace dt::examples
