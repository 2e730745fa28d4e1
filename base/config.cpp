#include <dt/config.h>
#include <dt/errors.h>

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>
#include <vector>

#include "base/environment.h"
#include "base/settings.h"
#include "base/spelling.h"
#include "base/text.h"

namespace dt {
namespace {

constexpr auto kSettings = std::to_array<Setting>({
    {"zero_stage", "0|1|2|3|auto",
     "What the ranks share out: 1 the optimizer state, 2 the gradients too, 3 the weights too. Default: auto."},
    {"offload_optimizer_device", "none|cpu|nvme|auto",
     "With cpu, the optimizer state lives and is updated in host memory; with nvme it lives on disk. Default: auto."},
    {"offload_param_device", "none|cpu|nvme|auto",
     "With cpu, weights live in host memory and visit the device when they are needed; with nvme, on disk. Default: "
     "auto."},
    {"offload_activation_device", "none|cpu|auto",
     "With cpu, what recomputation keeps for backward waits in host memory. Default: auto."},
    {"nvme_path", "DIR", "A folder for state on disk. Default: none; with an nvme offload, the output folder."},
    {"mixed_precision", "no|fp16|bf16", "The type to compute in. Master weights stay in fp32. Default: no."},
    {"gradient_accumulation_steps", "N", "Micro-batches for each optimizer step. Default: 1."},
    {"device", "auto|cuda|cpu|sim", "sim is a simulated accelerator. Default: auto, which is CUDA if there is a GPU."},
    {"device_memory", "SIZE",
     "Budget for each rank, such as 8GiB; on sim, the size of the GPU. Default: what is free on the GPU."},
    {"host_memory", "SIZE", "Budget for each machine. Default: what is available."},
    {"card", "NAME", "The GPU to simulate, and to model times on: a100-80gb, rtx-4090, rtx-3060 or t4."},
    {"frozen_host_memory", "SIZE",
     "The most host memory that keeps frozen weights; the rest are read from their files. Default: what is left."},
    {"optimizer_host_memory", "SIZE",
     "The most host memory that keeps optimizer state offloaded to nvme. Default: 0, or what is left if dt chose "
     "nvme."},
    {"device_update_share", "0..1|auto",
     "The part of an AdamW in host memory that streams through the GPU for its update. Default: 0, or a plan's."},
    {"gradient_queue", "SIZE",
     "The most host memory for gradients that wait to be added up. Default: four buckets, or a plan's."},
    {"update_in_backward", "", "Update weights during backward, and keep no gradients. No clipping or accumulation."},
    {"weight_cache", "SIZE",
     "The most device memory that keeps paged weights between uses. Default: what a step leaves of the budget."},
    {"bucket_size", "SIZE", "Weights that move as one transfer. Default: 32MiB, or 8MiB on the CPU."},
    {"stall_timeout", "SECONDS",
     "How long a rank waits for another before it ends the job; 0 is for ever. Default: 1800."},
    {"deterministic", "", "Use deterministic kernels and sums, so that a run on a GPU repeats bit for bit. Slower."},
    {"trace", "FILE", "Writes a timeline of the first ten steps, which Perfetto opens."},
});

[[noreturn]] void refuse(std::string_view name, std::string_view value, std::string_view expected) {
  throw InputError(fmt::format("--{} cannot be \"{}\": pass {}.", name, value, expected));
}

template <typename T>
T choose(std::string_view name, std::string_view value, std::initializer_list<std::pair<std::string_view, T>> choices) {
  std::string expected;
  for (const auto& choice : choices) {
    if (upper_case(choice.first) == upper_case(value)) {
      return choice.second;
    }
    if (!expected.empty()) {
      expected += &choice + 1 == choices.end() ? " or " : ", ";
    }
    expected += choice.first;
  }
  refuse(name, value, expected);
}

Offload parse_offload(std::string_view name, std::string_view value) {
  return choose<Offload>(
      name, value, {{"none", Offload::None}, {"cpu", Offload::Cpu}, {"nvme", Offload::Nvme}, {"auto", Offload::Auto}});
}

int parse_count(std::string_view name, std::string_view value) {
  int count = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), count);
  if (error != std::errc() || end != value.end() || count < 1) {
    refuse(name, value, "a whole number from 1 up");
  }
  return count;
}

std::optional<double> parse_share(std::string_view name, std::string_view value) {
  if (upper_case(value) == "AUTO") {
    return std::nullopt;
  }
  double share = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), share);
  if (error != std::errc() || end != value.end() || std::isnan(share) || share < 0 || share > 1) {
    refuse(name, value, "a number from 0 to 1, or auto");
  }
  return share;
}

bool parse_switch(std::string_view name, std::string_view value) {
  return choose<bool>(name, value, {{"true", true}, {"false", false}, {"1", true}, {"0", false}});
}

/// G and GiB are powers of 1024, GB is a power of 1000. Text that is no unit gives zero.
double bytes_in(const std::string& unit) {
  if (unit.empty() || unit == "B") {
    return 1;
  }
  const std::size_t prefix = std::string_view("KMGT").find(unit.front());
  const std::string rest = unit.substr(1);
  if (prefix == std::string_view::npos || (!rest.empty() && rest != "I" && rest != "IB" && rest != "B")) {
    return 0;
  }
  return std::pow(rest == "B" ? 1000.0 : 1024.0, static_cast<double>(prefix + 1));
}

std::int64_t parse_size(std::string_view name, std::string_view value) {
  double number = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), number, std::chars_format::fixed);
  const std::string unit = upper_case(trimmed({end, value.end()}));
  const double bytes = std::round(number * bytes_in(unit));
  // Nobody means 8 bytes by "8".
  const bool unit_forgotten = unit.empty() && number < 1024;
  if (error != std::errc() || unit_forgotten || std::isnan(bytes) || bytes < 1 || bytes > 0x1p62) {
    refuse(name, value, "a size with its unit, such as 8GiB, 8G or 500MiB");
  }
  return static_cast<std::int64_t>(bytes);
}

std::optional<std::int64_t> parse_budget(std::string_view name, std::string_view value) {
  return upper_case(value) == "AUTO" ? std::nullopt : std::optional(parse_size(name, value));
}

/// An allowance is a budget that may be zero.
std::optional<std::int64_t> parse_allowance(std::string_view name, std::string_view value) {
  return value == "0" ? 0 : parse_budget(name, value);
}

[[noreturn]] void refuse_name(std::string_view name) {
  std::vector<std::string> names;
  names.reserve(kSettings.size());
  for (const Setting& setting : kSettings) {
    names.emplace_back(setting.name);
  }
  const auto guess = nearest(name, names);
  throw InputError(fmt::format("dt has no setting \"{}\". {}", name,
                               guess ? fmt::format("Did you mean {}?", *guess) : "dt_launch --help lists them."));
}

void require_positive(std::string_view name, std::optional<std::int64_t> value) {
  if (value && *value < 1) {
    refuse(name, std::to_string(*value), "a number from 1 up");
  }
}

void require_not_negative(std::string_view name, std::optional<std::int64_t> value) {
  if (value && *value < 0) {
    refuse(name, std::to_string(*value), "0 or more");
  }
}

} // namespace

std::string Setting::variable() const {
  return "DT_" + upper_case(name);
}

std::span<const Setting> settings() {
  return kSettings;
}

Config Config::from_environment() {
  Config config;
  for (const Setting& setting : kSettings) {
    const std::string variable = setting.variable();
    try {
      if (is_set(variable.c_str())) {
        config.set(setting.name, environment_variable(variable.c_str()));
      }
    } catch (const InputError& error) {
      throw InputError(fmt::format("{} The value comes from {} in the environment.", error.what(), variable));
    }
  }
  return config;
}

void Config::set(std::string_view name, std::string_view value) {
  value = trimmed(value);
  if (name == "zero_stage") {
    zero_stage =
        choose<std::optional<int>>(name, value, {{"0", 0}, {"1", 1}, {"2", 2}, {"3", 3}, {"auto", std::nullopt}});
  } else if (name == "offload_optimizer_device") {
    offload_optimizer_device = parse_offload(name, value);
  } else if (name == "offload_param_device") {
    offload_param_device = parse_offload(name, value);
  } else if (name == "offload_activation_device") {
    offload_activation_device =
        choose<Offload>(name, value, {{"none", Offload::None}, {"cpu", Offload::Cpu}, {"auto", Offload::Auto}});
  } else if (name == "nvme_path") {
    nvme_path = value;
  } else if (name == "mixed_precision") {
    mixed_precision =
        choose<Precision>(name, value, {{"no", Precision::Fp32}, {"fp16", Precision::Fp16}, {"bf16", Precision::Bf16}});
  } else if (name == "gradient_accumulation_steps") {
    gradient_accumulation_steps = parse_count(name, value);
  } else if (name == "device") {
    device = choose<DeviceKind>(
        name, value,
        {{"auto", DeviceKind::Auto}, {"cuda", DeviceKind::Cuda}, {"cpu", DeviceKind::Cpu}, {"sim", DeviceKind::Sim}});
  } else if (name == "device_memory") {
    device_memory = parse_budget(name, value);
  } else if (name == "host_memory") {
    host_memory = parse_budget(name, value);
  } else if (name == "weight_cache") {
    weight_cache = parse_allowance(name, value);
  } else if (name == "frozen_host_memory") {
    frozen_host_memory = parse_allowance(name, value);
  } else if (name == "optimizer_host_memory") {
    optimizer_host_memory = parse_allowance(name, value);
  } else if (name == "card") {
    card = value;
  } else if (name == "stall_timeout") {
    stall_timeout = value == "0" ? 0 : parse_count(name, value);
  } else if (name == "deterministic") {
    deterministic = parse_switch(name, value);
  } else if (name == "device_update_share") {
    device_update_share = parse_share(name, value);
  } else if (name == "gradient_queue") {
    gradient_queue = parse_allowance(name, value);
  } else if (name == "update_in_backward") {
    update_in_backward = parse_switch(name, value);
  } else if (name == "bucket_size") {
    bucket_size = parse_budget(name, value);
  } else if (name == "trace") {
    trace = value;
  } else {
    refuse_name(name);
  }
}

void Config::validate() const {
  if (zero_stage && (*zero_stage < 0 || *zero_stage > 3)) {
    refuse("zero_stage", std::to_string(*zero_stage), "0, 1, 2, 3 or auto");
  }
  require_positive("gradient_accumulation_steps", gradient_accumulation_steps);
  require_positive("device_memory", device_memory);
  require_positive("host_memory", host_memory);
  require_positive("bucket_size", bucket_size);
  require_not_negative("weight_cache", weight_cache);
  require_not_negative("frozen_host_memory", frozen_host_memory);
  require_not_negative("optimizer_host_memory", optimizer_host_memory);
  require_not_negative("stall_timeout", stall_timeout);
  require_not_negative("gradient_queue", gradient_queue);
  if (device_update_share) {
    parse_share("device_update_share", fmt::to_string(*device_update_share));
  }
  if (update_in_backward && gradient_accumulation_steps > 1) {
    throw InputError(
        "--update_in_backward keeps no gradients to add up. Leave it out, or pass --gradient_accumulation_steps 1 and "
        "a larger batch.");
  }
  if (update_in_backward && mixed_precision == Precision::Fp16) {
    throw InputError(
        "--update_in_backward cannot take back a step that overflows, as fp16 needs to find its loss scale. Leave it "
        "out, or pass --mixed_precision bf16.");
  }
  if (offload_activation_device == Offload::Nvme) {
    refuse("offload_activation_device", "nvme", "none, cpu or auto");
  }
}

} // namespace dt
