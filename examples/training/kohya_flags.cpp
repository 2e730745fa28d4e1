#include "examples/training/kohya_flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>

#include "dt/errors.h"

namespace dt::examples {
namespace {

using enum Takes;

constexpr ForeignFlags kDreamBoothOnly = ForeignFlags::DreamBooth;

// Here the reason is the name of dt's flag, which means the same and takes the same kind of value.
constexpr auto kKohyaSynonyms = std::to_array<ForeignFlag>({
    {"caption_extention", Text, "caption_extension"},
    {"dataset_repeats", Integer, "repeats"},
    {"flip_aug", Nothing, "random_flip", kDreamBoothOnly},
    {"learning_rate_te", Number, "text_encoder_lr", kDreamBoothOnly},
    {"log_tracker_name", Text, "tracker_project_name"},
    {"log_with", Text, "report_to"},
    {"lr_scheduler_num_cycles", Integer, "lr_num_cycles"},
    {"lr_scheduler_power", Number, "lr_power"},
    {"max_data_loader_n_workers", Integer, "dataloader_num_workers"},
    {"max_train_epochs", Integer, "num_train_epochs"},
    {"min_snr_gamma", Number, "snr_gamma"},
    {"network_alpha", Number, "lora_alpha", kDreamBoothOnly},
    {"network_dim", Integer, "rank", kDreamBoothOnly},
    {"sample_every_n_epochs", Integer, "validation_epochs"},
    {"sample_every_n_steps", Integer, "validation_steps"},
    {"save_every_n_steps", Integer, "save_n_steps"},
    {"t5xxl_max_token_length", Integer, "max_sequence_length"},
    {"train_data_dir", Text, "instance_data_dir", kDreamBoothOnly},
    {"vae", Text, "pretrained_vae_model_name_or_path"},
});

constexpr const char* kFusedAttention = "LibTorch's fused attention is always used";
constexpr const char* kPlannerDecides = "the planner decides what stays on the GPU";
constexpr const char* kTextIsCached =
    "what a frozen text encoder makes of a fixed caption is always kept in --cache_dir";
constexpr const char* kAlwaysSafetensors = "weights are always saved as safetensors";
constexpr const char* kStateIsSaved = "--checkpointing_steps says when all that resuming needs is saved";

constexpr auto kKohyaUnneeded = std::to_array<ForeignFlag>({
    {"blocks_to_swap", Text, kPlannerDecides},
    {"cache_latents_to_disk", Nothing, "latents that are cached are always kept in --cache_dir"},
    {"cache_text_encoder_outputs", Nothing, kTextIsCached},
    {"cache_text_encoder_outputs_to_disk", Nothing, kTextIsCached},
    {"cpu_offload_checkpointing", Nothing, kPlannerDecides},
    {"dim_from_weights", Nothing, "--network_weights gives the rank unless --rank does", kDreamBoothOnly},
    {"fused_backward_pass", Nothing, "only --update_in_backward, with --max_grad_norm 0, does without gradients"},
    {"highvram", Nothing, kPlannerDecides},
    {"lowram", Nothing, kPlannerDecides},
    {"mem_eff_attn", Nothing, kFusedAttention},
    {"network_train_unet_only", Nothing, "a text encoder learns only with --train_text_encoder", kDreamBoothOnly},
    {"no_half_vae", Nothing, "the VAE never computes in fp16"},
    {"persistent_data_loader_workers", Nothing, "the threads that read ahead last for the whole run"},
    {"random_crop", Nothing, "crops are random unless --center_crop is given", kDreamBoothOnly},
    {"save_model_as", Text, kAlwaysSafetensors},
    {"save_state", Nothing, kStateIsSaved},
    {"sdpa", Nothing, kFusedAttention},
    {"text_encoder_batch_size", Text, "the planner encodes as many captions at once as fit"},
    {"use_safetensors", Nothing, kAlwaysSafetensors},
    {"v2", Nothing, "the model's files show its family"},
    {"vae_batch_size", Text, "the planner encodes as many images at once as fit"},
    {"xformers", Nothing, kFusedAttention},
});

constexpr const char* kOnlyNoiseOffset = "leave it out; --noise_offset is the only change to the noise";
constexpr const char* kOnlySquaredError = "leave it out; the loss is the squared error, which --snr_gamma weights";
constexpr const char* kAllTimesteps = "leave it out; all timesteps are trained, and --weighting_scheme weights FLUX's";
constexpr const char* kExportsAreKept =
    "leave it out; exports are all kept, and --checkpoints_total_limit limits checkpoints";
constexpr const char* kPassOptimizer = "pass --optimizer AdamW, Adafactor or Prodigy; AdamW8bit is --use_8bit_adam";

constexpr auto kKohyaRefused = std::to_array<ForeignFlag>({
    {"adaptive_noise_scale", Text, kOnlyNoiseOffset},
    {"apply_t5_attn_mask", Nothing, "leave it out; T5 reads its padding, as in diffusers"},
    {"bucket_no_upscale", Nothing, "leave it out; every bucket has about the area of --resolution squared"},
    {"caption_dropout_every_n_epochs", Text, "pass --caption_dropout_rate"},
    {"caption_separator", Text, "leave it out, and put commas between tags"},
    {"color_aug", Nothing, "leave it out; colours are never changed"},
    {"dataset_config", Text, "name the folder with --train_data_dir, and pass the file's other settings as flags"},
    {"debiased_estimation_loss", Nothing, kOnlySquaredError},
    {"discrete_flow_shift", Text, kAllTimesteps},
    {"fp8_base_unet", Nothing, "pass --fp8_base, which leaves the text encoders as they are"},
    {"full_bf16", Nothing, "pass --mixed_precision bf16; --optimizer_state 8bit_sr also does without fp32 weights"},
    {"full_fp16", Nothing, "pass --mixed_precision fp16, which keeps fp32 weights for the update"},
    {"huber_c", Text, kOnlySquaredError},
    {"huber_schedule", Text, kOnlySquaredError},
    {"huggingface_repo_id", Text, "pass --push_to_hub and --hub_model_id"},
    {"in_json", Text, "write the captions into a metadata.jsonl, and name its folder with --dataset_name"},
    {"ip_noise_gamma", Text, kOnlyNoiseOffset},
    {"keep_tokens_separator", Text, "pass --keep_tokens with the number of tags that stay first"},
    {"loss_type", Text, kOnlySquaredError},
    {"lr_scheduler_type", Text, "pass --lr_scheduler"},
    {"max_timestep", Text, kAllTimesteps},
    {"max_token_length", Text, "pass --tokenizer_max_length with 2 more: 152 for 150, or 227 for 225"},
    {"max_validation_steps", Text, "lower --validation_split"},
    {"min_timestep", Text, kAllTimesteps},
    {"model_prediction_type", Text, "leave it out; FLUX always predicts the flow, which kohya calls raw"},
    {"multires_noise_discount", Text, kOnlyNoiseOffset},
    {"multires_noise_iterations", Text, kOnlyNoiseOffset},
    {"network_args", Texts, "pass --lora_layers to choose linear layers, or --use_dora", kDreamBoothOnly},
    {"network_dropout", Text, "pass --lora_dropout, which drops the LoRA's inputs and not its ranks", kDreamBoothOnly},
    {"network_module", Text, "leave it out; --rank trains a LoRA, and --use_dora makes it a DoRA", kDreamBoothOnly},
    {"network_train_text_encoder_only", Nothing,
     "pass --train_text_encoder and --text_encoder_lr, with --learning_rate 0", kDreamBoothOnly},
    {"optimizer_args", Texts,
     "pass --adam_weight_decay, --adam_beta1, --adam_beta2 or --prodigy_decouple and its like"},
    {"optimizer_type", Text, kPassOptimizer},
    {"reg_data_dir", Text, "pass --with_prior_preservation, --class_data_dir and --class_prompt", kDreamBoothOnly},
    {"resume", Text, "pass --resume_from_checkpoint for a checkpoint of dt's; kohya's states cannot be resumed"},
    {"sample_at_first", Nothing, "run once with --max_train_steps 0, which draws the untrained model's images"},
    {"sample_prompts", Text, "pass the prompts to --validation_prompt, and their --n to --validation_negative_prompt"},
    {"sample_sampler", Text, "leave it out; in DreamBooth --validation_scheduler chooses the sampler"},
    {"save_last_n_epochs", Text, kExportsAreKept},
    {"save_last_n_steps", Text, kExportsAreKept},
    {"save_precision", Text, "pass --save_weight_dtype with fp32, fp16 or bf16"},
    {"scale_v_pred_loss_like_noise_pred", Nothing, kOnlySquaredError},
    {"scale_weight_norms", Text, "leave it out; --adam_weight_decay keeps weights small"},
    {"sigmoid_scale", Text, "pass --weighting_scheme logit_normal and --logit_std"},
    {"timestep_sampling", Text, "pass --weighting_scheme: logit_normal for sigmoid, or none for uniform"},
    {"tokenizer_cache_dir", Text, "pass that folder to --tokenizer_name, or leave it out"},
    {"unet_lr", Text, "pass --learning_rate; a text encoder has --text_encoder_lr", kDreamBoothOnly},
    {"use_lion_optimizer", Nothing, kPassOptimizer},
    {"v_parameterization", Nothing, "pass --prediction_type v_prediction, unless the model's files say so already"},
    {"weighted_captions", Nothing, "leave it out, and remove weights such as (word:1.2) from the captions"},
    {"zero_terminal_snr", Nothing, "leave it out; the model's files say whether its schedule has zero terminal SNR"},
});

} // namespace

void describe_kohya_flags(ForeignFlags which, boost::program_options::options_description& all) {
  FlagGroup synonyms("Flags of kohya's trainers that have another name");
  for (const ForeignFlag& flag : kKohyaSynonyms) {
    if (flag.owner <= which) {
      declare(flag, fmt::format("the same as --{}", flag.reason), synonyms);
    }
  }
  synonyms.add_to(all);
  describe_table("Flags of kohya's trainers that have no effect", kKohyaUnneeded, which, all);
  describe_table("Flags of kohya's trainers that are refused", kKohyaRefused, which, all);
}

void answer_kohya_flags(ForeignFlags which, Flags& flags) {
  std::string refusals;
  for (const ForeignFlag& flag : kKohyaRefused) {
    refusals += flags.given(flag.name) ? fmt::format("\n  --{}: {}.", flag.name, flag.reason) : "";
  }
  if (!refusals.empty()) {
    throw InputError("dt does not take these flags of kohya's trainers:" + refusals);
  }
  std::vector<std::string> renamed;
  for (const ForeignFlag& flag : kKohyaSynonyms) {
    if (flag.owner <= which && flags.given(flag.name)) {
      flags.rename(flag.name, flag.reason);
      renamed.push_back(fmt::format("--{} as --{}", flag.name, flag.reason));
    }
  }
  if (!renamed.empty()) {
    flags.note(
        fmt::format("dt reads {}. It keeps its own defaults, where kohya has a batch of 1, centred crops, and for a "
                    "LoRA an alpha of "
                    "1 and a trained text encoder.",
                    fmt::join(renamed, ", ")));
  }
  for (const ForeignFlag& flag : kKohyaUnneeded) {
    flags.unneeded(flag.name, flag.reason);
  }
}

} // namespace dt::examples
