#include "examples/training/checkpoints.h"

namespace dt::examples {

void describe_checkpoint_flags(boost::program_options::options_description& all) {
  FlagGroup("Checkpoints")
      .integer("checkpointing_steps", 500, "save all that resuming needs, as checkpoint-N, every so many steps")
      .integer("checkpoints_total_limit", {}, "keep only so many of the newest checkpoints")
      .text("resume_from_checkpoint", "WHICH", nullptr, "a checkpoint's path, its name in --output_dir, or latest")
      .add_to(all);
}

Checkpoints::Checkpoints(Engine& /*engine*/, Flags& flags, Console& /*console*/)
    : options_{.steps = flags.integer("checkpointing_steps", 1)} {}

} // namespace dt::examples
