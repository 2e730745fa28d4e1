#include "launcher/accelerate.h"

#include <boost/program_options/value_semantic.hpp>

#include <algorithm>
#include <array>

#include "base/environment.h"
#include "base/text.h"
#include "launcher/deepspeed.h"
#include "launcher/reader.h"

namespace dt::launcher {
namespace {

using enum Rule::Kind;

constexpr std::string_view kNoTpu = "dt runs on NVIDIA GPUs and on CPUs. Leave it out, or pass --multi_gpu or --cpu";
constexpr std::string_view kDataParallel =
    "each rank of dt trains on a batch of its own. To spread a model over the ranks, pass --zero_stage 3";
constexpr std::string_view kThroughMpi = "ranks meet through MPI";
constexpr std::string_view kTuned = "dt arranges sharding itself";
constexpr std::string_view kForTpus = "for TPUs";

/// The rules go by the name of the flag. The file has the same names, in blocks.
constexpr auto kAccelerateRules = std::to_array<Rule>({
    {Sets, "", "zero_stage", "zero_stage"},
    {Sets, "", "offload_optimizer_device", "offload_optimizer_device"},
    {Sets, "", "offload_param_device", "offload_param_device"},
    {Sets, "", "gradient_accumulation_steps", "gradient_accumulation_steps"},
    {Sets, "", "gpu_ids", "gpu_ids"},
    {Sets, "", "num_machines", "num_machines"},
    {Sets, "", "num_cpu_threads_per_process", "num_cpu_threads_per_process"},
    {Read, "",
     "compute_environment distributed_type cpu use_cpu multi_gpu use_deepspeed use_fsdp num_processes mixed_precision "
     "module fp16 gradient_clipping deepspeed_config_file deepspeed_hostfile mpirun_hostfile"},
    {Read, "", "offload_optimizer_nvme_path offload_param_nvme_path"},
    {Read, "fsdp_", "version sharding_strategy reshard_after_forward offload_params activation_checkpointing"},
    {Read, "parallelism_config_", "tp_size cp_size sp_size"},
    {Read, "",
     "deepspeed_config fsdp_config megatron_lm_config mpirun_config fp8_config dynamo_config parallelism_config"},

    {Refused, "", "tpu tpu_cluster", kNoTpu},
    {Refused, "", "use_megatron_lm", kDataParallel},

    {Unneeded, "",
     "main_process_ip main_process_port rdzv_backend rdzv_conf same_network role monitor_interval mpirun_ccl "
     "deepspeed_multinode_launcher deepspeed_exclusion_filter deepspeed_inclusion_filter",
     kThroughMpi},
    {UnneededIfOn, "", "machine_rank", kThroughMpi},
    {UnneededIfOn, "", "max_restarts", "a run that fails is not started again"},
    {UnneededIfOn, "", "debug quiet tee log_dir", "all ranks write to this output, and an error is shown once"},
    {UnneededIfOn, "", "enable_cpu_affinity", "each rank is bound to its share of the cores"},
    {Unneeded, "", "no_python", "only a .py file is run by Python"},
    {Unneeded, "",
     "main_training_function no_tpu_cluster tpu_name tpu_zone tpu_vm tpu_env vm env command_file commands", kForTpus},
    {UnneededIfOn, "", "downcast_bf16 tpu_use_cluster tpu_use_sudo", kForTpus},
    {UnneededIfOn, "",
     "dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation dynamo_* ipex ipex_config.*",
     "nothing is compiled"},
    {Unneeded, "", "zero3_init_flag zero3_save_16bit_model deepspeed_moe_layer_cls_names use_parallelism_config",
     kTuned},
    {Unneeded, "fsdp_",
     "auto_wrap_policy min_num_params transformer_layer_cls_to_wrap backward_prefetch backward_prefetch_policy "
     "forward_prefetch state_dict_type use_orig_params cpu_ram_efficient_loading sync_module_states ignored_modules",
     kTuned},
    {Unneeded, "parallelism_config_",
     "dp_replicate_size dp_shard_size cp_backend cp_comm_strategy sp_backend sp_seq_length sp_seq_length_is_variable "
     "sp_attn_implementation",
     kTuned},
    {UnneededIfOn, "", "fsdp_activation_checkpointing_offload", "activations stay on the device"},
    {Unneeded, "", "fp8_use_autocast_during_eval fp8_*", "for fp8"},
    {Unneeded, "", "megatron_lm_*", "for Megatron-LM"},
    {Unneeded, "",
     "aws_access_key_id aws_secret_access_key ec2_instance_type iam_role_name image_uri profile region base_job_name "
     "pytorch_version transformers_version py_version sagemaker_inputs_file sagemaker_metrics_file additional_args.*",
     "for SageMaker"},
});

constexpr std::string_view kSwitches =
    "quiet cpu multi_gpu tpu ipex enable_cpu_affinity dynamo_use_fullgraph dynamo_use_dynamic "
    "dynamo_use_regional_compilation use_deepspeed use_fsdp use_parallelism_config use_megatron_lm same_network module "
    "no_python tpu_cluster no_tpu_cluster tpu_use_sudo downcast_bf16 fp8_use_autocast_during_eval debug";

constexpr std::string_view kOnlyInFiles =
    "compute_environment distributed_type use_cpu fp16 deepspeed_config fsdp_config megatron_lm_config mpirun_config "
    "fp8_config dynamo_config parallelism_config ipex_config.* tpu_name tpu_zone tpu_vm tpu_env tpu_use_cluster "
    "command_file commands ec2_instance_type iam_role_name image_uri profile region base_job_name pytorch_version "
    "transformers_version py_version sagemaker_inputs_file sagemaker_metrics_file additional_args.*";

/// A block of the file whose keys are flags.
struct Block {
  std::string_view name;
  /// The flags start with this, and the keys may lack it.
  std::string_view prefix;
  /// The block counts only under this distributed_type, or under all if it is empty.
  std::string_view type;
};

constexpr auto kBlocks = std::to_array<Block>({{"deepspeed_config", "", "deepspeed"},
                                               {"fsdp_config", "fsdp_", "fsdp"},
                                               {"megatron_lm_config", "megatron_lm_"},
                                               {"fp8_config", "fp8_"},
                                               {"dynamo_config", "dynamo_"},
                                               {"parallelism_config", "parallelism_config_"},
                                               {"mpirun_config"}});

void read_distributed_type(Reader& reader) {
  for (const auto& [key, type] : {std::pair{"cpu", "multi_cpu"},
                                  {"multi_gpu", "multi_gpu"},
                                  {"use_deepspeed", "deepspeed"},
                                  {"use_fsdp", "fsdp"}}) {
    if (reader.truth(key).value_or(false)) {
      reader.offer(key, "distributed_type", type);
    }
  }
  reader.unneeded("use_deepspeed", "ZeRO sharding and offload are part of dt");

  constexpr const char* kKey = "distributed_type";
  const std::string type = as_truth(reader.text(kKey)) == false ? "no" : lower_case(reader.text(kKey));
  if (type == "megatron_lm") {
    reader.offer(kKey, kKey, type, std::string(kDataParallel) + " --multi_gpu");
  } else if (is_among(type, "xla tpu multi_npu multi_mlu multi_sdaa multi_musa multi_xpu multi_hpu multi_neuron")) {
    reader.offer(kKey, kKey, type, std::string(kNoTpu));
  } else if (is_among(type, "no multi_cpu multi_gpu deepspeed fsdp")) {
    reader.offer(kKey, kKey, type);
  } else if (!type.empty()) {
    reader.refuse_value(kKey, "NO, MULTI_CPU, MULTI_GPU, DEEPSPEED or FSDP");
  }
}

std::string stage_of_strategy(const Reader& reader, const std::string& key) {
  // Older versions of accelerate wrote a strategy's number.
  const std::string strategy = lower_case(reader.text(key));
  if (is_among(strategy, "full_shard 1 hybrid_shard 4 true")) {
    return "3";
  }
  if (is_among(strategy, "shard_grad_op 2 hybrid_shard_zero2 5 no_reshard false")) {
    return "2";
  }
  if (!is_among(strategy, "no_shard 3")) {
    reader.refuse_value(key, "FULL_SHARD, SHARD_GRAD_OP, NO_SHARD, HYBRID_SHARD, HYBRID_SHARD_ZERO2, true or false");
  }
  return "0";
}

void read_fsdp(Reader& reader) {
  std::string key = "fsdp_sharding_strategy";
  std::string other = "fsdp_reshard_after_forward";
  if (reader.text(key).empty() || (reader.number("fsdp_version") == 2 && !reader.text(other).empty())) {
    key.swap(other);
  }
  if (!reader.text(key).empty()) {
    reader.offer(key, "zero_stage", stage_of_strategy(reader, key));
    reader.unneeded(other, key + " decides");
  }
  // FSDP updates the weights where it keeps them.
  if (const auto offload = reader.truth("fsdp_offload_params")) {
    for (const char* flag : {"offload_param_device", "offload_optimizer_device"}) {
      reader.offer("fsdp_offload_params", flag, *offload ? "cpu" : "none");
    }
  }
  if (reader.truth("fsdp_activation_checkpointing").value_or(false)) {
    reader.offer("fsdp_activation_checkpointing", "gradient_checkpointing", "");
  }
}

void read_precision(Reader& reader) {
  if (const std::string precision = reader.text("mixed_precision"); !precision.empty()) {
    reader.offer("mixed_precision", "mixed_precision", as_truth(precision) == false ? "no" : precision);
  } else if (reader.truth("fp16").value_or(false)) {
    reader.offer("fp16", "mixed_precision", "fp16");
  }
}

/// Reads all but the distributed type, which has been offered by now.
void read_settings(Reader& reader, const Choices& choices) {
  const auto type = choices.find("distributed_type");
  const auto is_type = [&](std::string_view name) { return type && type->value == name; };
  if (type && !type->objection.empty()) {
    choices.refuse(type->source, type->key, "is " + type->value + ", which is not supported: " + type->objection + ".");
  }
  // accelerate starts one process then, whatever the number. It writes -1 for a number that is left open.
  if (const std::string count = reader.text("num_processes"); is_type("no") && count != "1") {
    reader.unneeded("num_processes", "distributed_type is NO");
  } else if (!count.empty() && count != "-1") {
    reader.offer("num_processes", "num_processes", count);
  }
  reader.apply(kAccelerateRules);
  read_precision(reader);
  read_fsdp(reader);
  offer_nvme_path(reader, choices, "offload_optimizer_nvme_path", "offload_param_nvme_path");
  for (const auto& [key, flag] : {std::pair{"gradient_clipping", "max_grad_norm"},
                                  {"deepspeed_config_file", "deepspeed_config_file"},
                                  {"deepspeed_hostfile", "hostfile"},
                                  {"mpirun_hostfile", "hostfile"}}) {
    if (const std::string value = reader.text(key); !value.empty() && lower_case(value) != "none") {
      reader.offer(key, flag, value);
    }
  }
  for (const char* key : {"parallelism_config_tp_size", "parallelism_config_cp_size", "parallelism_config_sp_size"}) {
    if (reader.number(key) > 1) {
      reader.refuse(key, "cannot be above 1: " + std::string(kDataParallel) + ".");
    }
  }
}

/// Takes the keys out of their blocks, and leaves out a block that accelerate would not read.
Entries as_flags(const Entries& file, Choices& choices) {
  const auto type = choices.find("distributed_type");
  Entries flags;
  for (const Entry& entry : file) {
    const auto block = std::ranges::find(kBlocks, entry.key.substr(0, entry.key.find('.')), &Block::name);
    if (block == kBlocks.end() || block->name == entry.key) {
      if (block != kBlocks.end() && !entry.value.empty()) {
        choices.refuse(Source::AccelerateFile, entry.key, "must be a block of settings, one on each indented line.");
      }
      flags.push_back(entry);
    } else if (type && !block->type.empty() && block->type != type->value) {
      choices.unneeded(Source::AccelerateFile, std::string(block->name), "the distributed type is " + type->value);
    } else {
      const std::string key = entry.key.substr(block->name.size() + 1);
      flags.push_back({key.starts_with(block->prefix) ? key : std::string(block->prefix) + key, entry.value});
    }
  }
  return flags;
}

} // namespace

void add_accelerate_flags(boost::program_options::options_description& flags) {
  for (const Rule& rule : kAccelerateRules) {
    for (const std::string& key : keys_of(rule)) {
      if (is_among(key, kOnlyInFiles) || flags.find_nothrow(key, /*approx=*/false) != nullptr) {
        continue;
      }
      if (is_among(key, kSwitches)) {
        flags.add_options()(key.c_str(), "");
      } else {
        flags.add_options()(key.c_str(), boost::program_options::value<std::string>(), "");
      }
    }
  }
}

std::filesystem::path default_config_path() {
  std::filesystem::path home = "~/.cache/huggingface";
  if (is_set("HF_HOME")) {
    home = environment_variable("HF_HOME");
  } else if (is_set("XDG_CACHE_HOME")) {
    home = std::filesystem::path(environment_variable("XDG_CACHE_HOME")) / "huggingface";
  }
  return expand_home(home / "accelerate" / "default_config.yaml");
}

void read_accelerate_flags(Entries flags, Choices& choices) {
  Reader reader(Source::Flags, std::move(flags), choices);
  read_distributed_type(reader);
  read_settings(reader, choices);
  if (reader.truth("cpu").value_or(false)) {
    reader.offer("cpu", "device", "cpu");
  }
}

void read_accelerate_file(const Entries& file, Choices& choices) {
  Reader top(Source::AccelerateFile, file, choices);
  if (const std::string place = top.text("compute_environment");
      !place.empty() && lower_case(place) != "local_machine") {
    top.refuse("compute_environment", "is " + place +
                                          ", but dt starts no jobs elsewhere. Run dt_launch on the machine "
                                          "that trains, with LOCAL_MACHINE.");
  }
  read_distributed_type(top);
  Reader reader(Source::AccelerateFile, as_flags(file, choices), choices);
  read_settings(reader, choices);
  if (const auto type = choices.find("distributed_type");
      reader.truth("use_cpu").value_or(false) ||
      (type && type->source == Source::AccelerateFile && type->value == "multi_cpu")) {
    reader.offer("use_cpu", "device", "cpu");
  }
}

} // namespace dt::launcher
