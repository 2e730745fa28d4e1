#include "examples/training/foreign_flags.h"

#include <array>

namespace dt::examples {
namespace {

constexpr ForeignFlags kDreamBooth = ForeignFlags::DreamBooth;

constexpr auto kUnneeded = std::to_array<ForeignFlag>({
    {"enable_model_cpu_offload", Takes::Nothing, "--offload_param_device decides where weights live"},
    {"enable_npu_flash_attention", Takes::Nothing, "dt runs on no NPU, and uses LibTorch's fused attention"},
    {"enable_xformers_memory_efficient_attention", Takes::Nothing, "LibTorch's fused attention is always used"},
    {"set_grads_to_none", Takes::Nothing, "gradients are always cleared by the step"},
    {"use_auth_token", Takes::Nothing, "the stored Hub token is always used"},
    {"cache_latents", Takes::Nothing,
     "latents are cached unless DreamBooth's crops vary, which --center_crop prevents"},
    {"local_rank", Takes::Integer, "each rank learns its number from MPI", kDreamBooth},
    {"pre_compute_text_embeddings", Takes::Nothing, "a frozen text encoder always runs once, before training",
     kDreamBooth},
    {"sample_batch_size", Takes::Integer, "the planner draws as many class images at once as fit", kDreamBooth},
});

constexpr auto kRefused = std::to_array<ForeignFlag>({
    {"class_labels_conditioning", Takes::Text,
     "only DeepFloyd IF takes class labels, and FLUX, SD and SDXL train without", kDreamBooth},
    {"do_edm_style_training", Takes::Nothing, "there is no EDM objective, and --snr_gamma is the nearest weighting",
     kDreamBooth},
    {"validation_images", Takes::Texts,
     "only DeepFloyd IF's upscaler starts from images, and --validation_prompt is enough", kDreamBooth},
});

} // namespace

void declare(const ForeignFlag& flag, const std::string& help, FlagGroup& group) {
  switch (flag.takes) {
    case Takes::Nothing:
      group.toggle(flag.name, help.c_str());
      break;
    case Takes::Integer:
      group.integer(flag.name, {}, help.c_str());
      break;
    case Takes::Number:
      group.number(flag.name, {}, help.c_str());
      break;
    case Takes::Text:
      group.text(flag.name, "TEXT", nullptr, help.c_str());
      break;
    case Takes::Texts:
      group.texts(flag.name, "TEXT...", help.c_str());
      break;
  }
}

void describe_table(const std::string& title, std::span<const ForeignFlag> table, ForeignFlags which,
                    boost::program_options::options_description& all) {
  FlagGroup group(title);
  for (const ForeignFlag& flag : table) {
    if (flag.owner <= which) {
      declare(flag, flag.reason, group);
    }
  }
  group.add_to(all);
}

void describe_foreign_flags(ForeignFlags which, boost::program_options::options_description& all) {
  describe_table("Flags of diffusers' scripts that have no effect", kUnneeded, which, all);
  describe_table("Flags of diffusers' scripts that are refused", kRefused, which, all);
}

void answer_foreign_flags(Flags& flags) {
  for (const ForeignFlag& flag : kRefused) {
    if (flags.given(flag.name)) {
      Flags::refuse(flag.name, std::string("is not supported. Leave it out: ") + flag.reason + ".");
    }
  }
  for (const ForeignFlag& flag : kUnneeded) {
    flags.unneeded(flag.name, flag.reason);
  }
}

} // namespace dt::examples
