#include "launcher/deepspeed.h"

#include <array>
#include <cmath>

#include "base/environment.h"
#include "base/text.h"
#include "launcher/reader.h"

namespace dt::launcher {
namespace {

using enum Rule::Kind;

constexpr std::string_view kTunedTransfers = "dt arranges sharding and transfers itself";
constexpr std::string_view kScaled = "dt finds the loss scale itself";
constexpr std::string_view kReports = "DeepSpeed's reports";
constexpr std::string_view kZero = "zero_optimization.";

constexpr auto kDeepSpeedRules = std::to_array<Rule>({
    {Sets, "", "train_micro_batch_size_per_gpu", "train_batch_size"},
    {Sets, "", "gradient_accumulation_steps", "gradient_accumulation_steps"},
    {Sets, "", "gradient_clipping", "max_grad_norm"},
    {Sets, kZero, "stage", "zero_stage"},
    {Sets, kZero, "offload_optimizer.device", "offload_optimizer_device"},
    {Sets, kZero, "offload_param.device", "offload_param_device"},
    {Sets, "optimizer.params.", "eps", "adam_epsilon"},
    {Sets, "optimizer.params.", "weight_decay", "adam_weight_decay"},
    {Sets, "scheduler.params.", "warmup_num_steps", "lr_warmup_steps"},
    // JSON has no comments, so people write them as keys.
    {Read, "", "_* //* #* comment description"},
    {Read, "",
     "train_batch_size fp16.enabled fp16.loss_scale bf16.enabled bfloat16.enabled tensor_parallel.autotp_size"},
    {Read, kZero, "cpu_offload cpu_offload_param cpu_offload_params"},
    {Read, kZero, "offload_optimizer.nvme_path offload_param.nvme_path"},
    {Read, "optimizer.", "type params.lr params.betas params.adam_w_mode params.torch_adam params.bias_correction"},
    {Read, "scheduler.",
     "type params.warmup_min_lr params.warmup_max_lr params.warmup_type params.total_num_steps params.warmup_min_ratio "
     "params.cos_min_ratio params.last_batch_iteration"},

    {Refused, "", "amp.* torch_autocast.*", "remove it, and pass --mixed_precision fp16 or bf16"},
    {Refused, "", "fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states",
     "the optimizer's state is fp32. Remove it; --offload_optimizer_device cpu keeps that state off the device"},
    {Refused, kZero,
     "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients zeropp_loco_param.*",
     "dt quantizes neither weights nor gradients. Remove it; --mixed_precision bf16 halves them"},
    {Refused, kZero, "zenflow.*", "dt updates every weight at every step. Remove it, and keep offload_optimizer"},
    {Refused, "optimizer.params.", "amsgrad", "dt's optimizer is plain AdamW. Remove it"},
    {Refused, "optimizer.params.", "max_grad_norm", "give gradient_clipping at the top level"},
    {Refused, "",
     "compression_training.* quantize_training.* weight_quantization.* eigenvalue.* progressive_layer_drop.* "
     "sparse_attention.* curriculum_learning.* data_efficiency.*",
     "it changes what is trained, and dt has nothing like it. Remove it to train the plain way"},
    {Refused, "", "elasticity.* autotuning.*",
     "dt does not choose the batch size. Remove it, and pass --train_batch_size"},

    {Unneeded, "fp16.", "initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale",
     kScaled},
    {Unneeded, "",
     "fp16.auto_cast bf16.immediate_grad_update bf16.check_grad_overflow communication_data_type data_types.* "
     "seq_parallel_communication_data_type seq_parallel_comm_data_type prescale_gradients gradient_predivide_factor "
     "fp32_allreduce",
     "dt chooses how to cast and sum; only rounding differs"},
    {Unneeded, kZero,
     "contiguous_gradients overlap_comm reduce_scatter reduce_bucket_size allgather_partitions allgather_bucket_size "
     "use_multi_rank_bucket_allreduce sub_group_size round_robin_gradients ignore_unused_parameters legacy_stage1 "
     "load_from_fp32_weights elastic_checkpoint cpu_offload_use_pin_memory compute_grad_norm parameter_alignment "
     "zero_hpz_partition_size mics_shard_size mics_hierarchical_params_gather memory_efficient_linear "
     "pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks "
     "save_muon_momentum_buffer_in_memory leaf_module.* stage3_gather_fp16_weights_on_model_save "
     "stage3_prefetch_bucket_size stage3_param_persistence_threshold stage3_model_persistence_threshold "
     "stage3_max_live_parameters stage3_max_reuse_distance stage3_gather_16bit_weights_on_model_save "
     "stage3_module_granularity_threshold stage3_use_all_reduce_for_fetch_params stage3_allgather_sequential "
     "stage3_adaptive_prefetch_* prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
     "max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save module_granularity_threshold "
     "use_all_reduce_for_fetch_params allgather_sequential adaptive_prefetch_*",
     kTunedTransfers},
    {Unneeded, "zero_optimization.offload_optimizer.",
     "pin_memory buffer_count fast_init pipeline pipeline_read pipeline_write ratio super_offload cpuadam_cores_perc",
     kTunedTransfers},
    {Unneeded, "zero_optimization.offload_param.", "pin_memory buffer_count buffer_size max_in_cpu", kTunedTransfers},
    {Unneeded, "",
     "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather sparse_gradients graph_harvesting "
     "use_data_before_expert_parallel_ optimizer.legacy_fusion optimizer.params.fp32_optimizer_states "
     "tensor_parallel.* compile.* aio.*",
     kTunedTransfers},
    {Unneeded, "", "activation_checkpointing.*", "the trainer's --gradient_checkpointing decides"},
    {Unneeded, "", "checkpoint.* nebula.* pipeline.* hybrid_engine.* dataloader_drop_last vocabulary_size",
     "for scripts that call DeepSpeed themselves"},
    {UnneededIfOn, "",
     "steps_per_print wall_clock_breakdown memory_breakdown dump_state timers.* flops_profiler.* comms_logger.* "
     "tensorboard.* wandb.* comet.* csv_monitor.*",
     kReports},
});

void read_precision(Reader& reader, const Choices& choices) {
  const char* bf16_key = reader.has_block("bfloat16") ? "bfloat16.enabled" : "bf16.enabled";
  const auto fp16 = reader.truth("fp16.enabled");
  const auto bf16 = reader.truth(bf16_key);
  if (fp16 == true) {
    reader.offer("fp16.enabled", "mixed_precision", "fp16");
  }
  if (bf16 == true) {
    reader.offer(bf16_key, "mixed_precision", "bf16");
  }
  if (fp16 == false && bf16 == false) {
    reader.offer("fp16.enabled", "mixed_precision", "no");
  }
  if (reader.number("fp16.loss_scale").value_or(0) != 0) {
    if (const auto precision = choices.find("mixed_precision"); precision && lower_case(precision->value) == "fp16") {
      reader.refuse("fp16.loss_scale", "asks for a fixed scale, which is not supported. Give 0, for a dynamic one.");
    }
    reader.unneeded("fp16.loss_scale", "the run is not in fp16");
  }
}

/// Reads the keys that came before offload_optimizer and offload_param.
void read_old_offload(Reader& reader) {
  for (const auto& [key, flag] : {std::pair{"zero_optimization.cpu_offload", "offload_optimizer_device"},
                                  {"zero_optimization.cpu_offload_param", "offload_param_device"},
                                  {"zero_optimization.cpu_offload_params", "offload_param_device"}}) {
    if (reader.truth(key).value_or(false)) {
      reader.offer(key, flag, "cpu");
    }
  }
}

/// Comes before the keys are checked: another optimizer or scheduler has keys of its own.
void check_types(const Reader& reader) {
  const std::string optimizer = reader.text("optimizer.type");
  if (!optimizer.empty() && !is_among(lower_case(optimizer), "adam adamw fusedadam cpuadam")) {
    reader.refuse("optimizer.type", "is " + optimizer + ", which is not supported. Give AdamW, or remove the block.");
  }
  const std::string scheduler = reader.text("scheduler.type");
  if (!scheduler.empty() && !is_among(lower_case(scheduler), "warmuplr warmupdecaylr warmupcosinelr")) {
    reader.refuse("scheduler.type", "is " + scheduler +
                                        ", which is not supported. Remove the block, and pass "
                                        "--lr_scheduler linear, cosine or cosine_with_restarts.");
  }
}

void read_optimizer(Reader& reader) {
  constexpr const char* kBetas = "optimizer.params.betas";
  constexpr const char* kDecay = "optimizer.params.weight_decay";
  if (const std::string betas = reader.text(kBetas); !betas.empty()) {
    const std::size_t comma = betas.find(',');
    const std::string second = comma == std::string::npos ? "" : betas.substr(comma + 1);
    for (const auto& [flag, beta] : {std::pair{"adam_beta1", betas.substr(0, comma)}, {"adam_beta2", second}}) {
      if (as_number(beta)) {
        reader.offer(kBetas, flag, beta);
      } else if (beta != "auto") {
        reader.refuse_value(kBetas, "two numbers, as in [0.9, 0.999]");
      }
    }
  }
  if (reader.truth("optimizer.params.bias_correction") == false) {
    reader.refuse("optimizer.params.bias_correction", "cannot be false: dt's optimizer is plain AdamW. Remove it.");
  }
  // DeepSpeed's "Adam" is AdamW too, unless it is told otherwise.
  const bool coupled =
      lower_case(reader.text("optimizer.type")) != "adamw" && reader.truth("optimizer.params.adam_w_mode") == false;
  if (coupled && (reader.is_auto(kDecay) || reader.number(kDecay).value_or(0) != 0)) {
    reader.refuse("optimizer.params.adam_w_mode",
                  "cannot be false with a weight decay: dt's optimizer is AdamW. Remove it, or give a decay of 0.");
  }
  // DeepSpeed's own Adam has no decay by default. torch's AdamW has the trainers' 0.01.
  const bool torch_adamw = reader.truth("optimizer.params.torch_adam").value_or(false) && !coupled;
  if (reader.has_block("optimizer") && reader.text(kDecay).empty() && !reader.is_auto(kDecay) && !torch_adamw) {
    reader.offer(kDecay, "adam_weight_decay", "0");
  }
  // A scheduler overwrites the optimizer's rate.
  for (const char* key : {"scheduler.params.warmup_max_lr", "optimizer.params.lr"}) {
    if (reader.number(key)) {
      reader.offer(key, "learning_rate", reader.text(key));
      break;
    }
  }
}

/// Returns no objection if the trainers' schedules have this shape.
std::string object_to_schedule(const Reader& reader) {
  constexpr double kDefaultCosineFloor = 1e-4;
  const std::string shape = lower_case(reader.text("scheduler.params.warmup_type"));
  // Steps that are "auto" leave the warm-up to the trainer.
  if (shape.empty() ? !reader.is_auto("scheduler.params.warmup_num_steps") : shape != "linear") {
    return R"(its warm-up is logarithmic, which is DeepSpeed's default. Add "warmup_type": "linear" to its params)";
  }
  for (const std::string name : {"warmup_min_lr", "warmup_min_ratio"}) {
    if (reader.number("scheduler.params." + name).value_or(0) != 0) {
      return "dt's warm-up starts at 0. Remove " + name;
    }
  }
  if (reader.number("scheduler.params.cos_min_ratio") > kDefaultCosineFloor) {
    return "dt's cosine ends at 0. Remove cos_min_ratio";
  }
  if (reader.number("scheduler.params.last_batch_iteration").value_or(-1) != -1) {
    return "dt's schedules start at the first step. Remove last_batch_iteration";
  }
  return "";
}

void read_scheduler(Reader& reader, const Choices& choices) {
  constexpr const char* kWarmup = "scheduler.params.warmup_num_steps";
  constexpr const char* kTotal = "scheduler.params.total_num_steps";
  if (const std::string type = lower_case(reader.text("scheduler.type")); !type.empty()) {
    const std::string objection = object_to_schedule(reader);
    reader.offer("scheduler", "lr_scheduler",
                 type == "warmuplr"        ? "constant_with_warmup"
                 : type == "warmupdecaylr" ? "linear"
                                           : "cosine",
                 objection.empty() ? "" : objection + ", or pass --lr_scheduler");
    if (reader.text(kWarmup).empty() && !reader.is_auto(kWarmup)) {
      reader.offer(kWarmup, "lr_warmup_steps", "1000");
    }
  }
  if (choices.find("num_train_epochs")) {
    reader.unneeded(kTotal, "--num_train_epochs decides");
  } else if (reader.number(kTotal)) {
    reader.offer(kTotal, "max_train_steps", reader.text(kTotal));
  }
}

/// DeepSpeed's train_batch_size is the samples of a whole step. It fills in a part that is left open.
void read_batch(Reader& reader, std::optional<int> ranks, const Choices& choices) {
  constexpr const char* kKey = "train_batch_size";
  constexpr const char* kAccumulation = "gradient_accumulation_steps";
  const auto given = reader.number(kKey);
  if (!given) {
    return;
  }
  if (*given < 1 || *given > 1e9 || *given != std::floor(*given)) {
    reader.refuse_value(kKey, "a whole number from 1 up");
  }
  if (!ranks) {
    reader.refuse(kKey, R"(depends on the number of ranks, which this launcher does not tell. Give "auto".)");
  }
  const auto total = static_cast<std::int64_t>(*given);
  const auto micro = choices.count(kKey);
  const auto accumulation = choices.count(kAccumulation);
  const double known = 1.0 * *ranks * micro.value_or(1) * accumulation.value_or(1);
  const auto is_flagged = [&](const char* flag) { return choices.find(flag)->source < Source::DeepSpeedFile; };
  if (micro && accumulation && known == *given) {
    return;
  }
  if (micro && accumulation && (is_flagged(kKey) || is_flagged(kAccumulation))) {
    reader.unneeded(kKey, "flags decide the batch");
  } else if ((!micro || !accumulation) && std::fmod(*given, known) == 0) {
    reader.offer(kKey, micro ? kAccumulation : kKey, std::to_string(total / static_cast<std::int64_t>(known)));
  } else {
    const auto shown = [](std::optional<int> part) { return part ? std::to_string(*part) : "a whole number"; };
    reader.refuse(kKey, "is " + std::to_string(total) +
                            ", which is not ranks x micro-batch x accumulation steps: " + shown(ranks) + " x " +
                            shown(micro) + " x " + shown(accumulation) + R"(. Change one of them, or give "auto".)");
  }
}

} // namespace

void offer_nvme_path(Reader& reader, const Choices& choices, const std::string& optimizer_key,
                     const std::string& param_key) {
  std::string taken;
  for (const auto& [key, flag] :
       {std::pair{optimizer_key, "offload_optimizer_device"}, {param_key, "offload_param_device"}}) {
    const std::string path = reader.text(key);
    const auto device = choices.find(flag);
    if (path.empty() || lower_case(path) == "none") {
      continue;
    }
    // Stock files name a folder that they never use, and to dt a folder is leave to write state there.
    if (!device || lower_case(device->value) != "nvme") {
      reader.unneeded(key, "its device is not nvme");
    } else if (taken.empty()) {
      reader.offer(key, "nvme_path", expand_home(path));
      taken = path;
    } else if (path != taken) {
      reader.unneeded(key, "dt keeps all state in one folder, the optimizer's");
    }
  }
}

void read_deepspeed_file(Entries file, std::optional<int> ranks, Choices& choices) {
  Reader reader(Source::DeepSpeedFile, std::move(file), choices);
  check_types(reader);
  reader.apply(kDeepSpeedRules);
  if (reader.number("tensor_parallel.autotp_size") > 1) {
    reader.refuse("tensor_parallel", "is not supported. To spread a model over the ranks, pass --zero_stage 3.");
  }
  read_precision(reader, choices);
  read_old_offload(reader);
  offer_nvme_path(reader, choices, "zero_optimization.offload_optimizer.nvme_path",
                  "zero_optimization.offload_param.nvme_path");
  read_optimizer(reader);
  read_scheduler(reader, choices);
  read_batch(reader, ranks, choices);
}

} // namespace dt::launcher
