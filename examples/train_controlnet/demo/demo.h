#pragma once

#include <string_view>

#include "dt/engine.h"
#include "examples/support/flags.h"

// The demo only makes files and chooses defaults. What follows is an ordinary run.
namespace dt::examples::demo {

constexpr std::string_view kIntroduction =
    "This is a demo, since no model was named. A ControlNet for a tiny built-in model of the FLUX architecture\n"
    "learns to fill outlines. Nothing is downloaded.";

constexpr std::string_view kRealCommand = R"(That was a demo. To train on a real model, with one rank for each GPU:

  mpirun -np 2 dt_launch train_controlnet --pretrained_model_name_or_path path/to/FLUX.1-dev \
    --jsonl_for_train data.jsonl --output_dir controlnet-model --mixed_precision bf16 --gradient_checkpointing \
    --train_batch_size 1 --gradient_accumulation_steps 4 --learning_rate 1e-5 --max_train_steps 15000 \
    --num_double_layers 4 --num_single_layers 0 --validation_image edges.png --validation_prompt "a red barn"
)";

/// ZeRO-3 with both offloads, wherever the user has not chosen.
[[nodiscard]] Config configure(Config config);

/// Collective. Writes the model and the images under `<output_dir>/demo`, and makes them the flags' defaults.
void prepare(Flags& flags, Engine& engine);

} // namespace dt::examples::demo
