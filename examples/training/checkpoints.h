#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "dt/engine.h"
#include "examples/support/console.h"
#include "examples/training/flags.h"

namespace dt::examples {

struct CheckpointingOptions {
  std::int64_t steps = 1;
  std::optional<std::int64_t> total_limit;
  /// A path, a name in the output folder, or "latest". Empty for a fresh run.
  std::filesystem::path resume_from;
};

void describe_checkpoint_flags(boost::program_options::options_description& all);

/// A run's hold on its output folder, and the checkpoints in it.
class Checkpoints {
 public:
  /// Collective. Make it once --output_dir and --seed have their defaults, and before either is read: it opens the
  /// checkpoint to resume from, whose seed becomes the default.
  Checkpoints(Engine& engine, Flags& flags, Console& console);

 private:
  CheckpointingOptions options_;
};

} // namespace dt::examples
