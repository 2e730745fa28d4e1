#pragma once

#include "examples/diffusion/trainer.h"

// The demo only makes files and chooses defaults. What follows is an ordinary run.
namespace dt::examples::demo {

[[nodiscard]] inline bool is_wanted(const Flags& flags) {
  return !flags.given("pretrained_model_name_or_path");
}

/// If the demo is wanted, has the run write a model and images under `<output_dir>/demo`, and train on them.
void amend(Invocation& invocation);

} // namespace dt::examples::demo
