#include "runtime/plan/report.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "dt/errors.h"
#include "offload/ledger.h"
#include "runtime/plan/estimate.h"
#include "simulator/profile.h"

namespace dt::runtime {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 2;
constexpr std::int64_t kMiB = 1 << 20;

const char* name_of(Offload place) {
  if (place == Offload::Nvme) {
    return "nvme";
  }
  return place == Offload::Cpu ? "cpu" : "none";
}

/// Modelled seconds of a step for which each part is at work.
struct Part {
  const char* key;
  const char* name;
  double seconds;
};

std::vector<Part> parts_of(const HardwareBudget& hardware, const Verdict& verdict) {
  const Record& record = verdict.record;
  const Config& config = verdict.setup.config;
  const sim::Profile& card = sim::profile_named(hardware.card);
  const double micro_batches = config.gradient_accumulation_steps;
  const double host_update = host_update_seconds(hardware, record) * (1 - config.device_update_share.value_or(0)) /
                             (config.zero_stage > 0 ? hardware.ranks : 1);
  return {{"compute", "arithmetic", record.load.compute * micro_batches},
          {"launching", "launching kernels", record.load.launching * micro_batches},
          {"upload", "the link to the device", record.load.upload * micro_batches},
          {"download", "the link from the device", record.load.download * micro_batches},
          {"collective", "communication between ranks", record.load.collective * micro_batches},
          {"host_update", "the host's update", config.offload_optimizer_device == Offload::None ? 0 : host_update},
          {"disk", "the disk", record.phase(kTrainingPhase)->disk_bytes * hardware.local_ranks / card.disk_bytes}};
}

/// Parts hide behind each other where they can, but no phase is shorter than the disk's own time, and no step than any
/// of its parts.
double seconds_of(const HardwareBudget& hardware, const Verdict& verdict, const PhaseRecord& phase) {
  const double least = phase.name == kTrainingPhase
                           ? std::ranges::max(parts_of(hardware, verdict), {}, &Part::seconds).seconds
                           : phase.disk_bytes * hardware.local_ranks / sim::profile_named(hardware.card).disk_bytes;
  return std::max(phase.seconds, least);
}

std::string bottleneck(const HardwareBudget& hardware, const Verdict& verdict) {
  return std::ranges::max(parts_of(hardware, verdict), {}, &Part::seconds).name;
}

/// Rounded up to three digits' worth of MiB, so that the figure as printed is enough.
std::int64_t rounded_up(std::int64_t bytes) {
  const std::int64_t step = bytes > 1024 * kMiB ? 128 * kMiB : kMiB;
  return (bytes + step - 1) / step * step;
}

std::string as_flag(std::int64_t bytes) {
  return bytes > 1024 * kMiB ? fmt::format("{}GiB", static_cast<double>(bytes) / (1024.0 * kMiB))
                             : fmt::format("{}MiB", bytes / kMiB);
}

/// The budgets with which the verdict's setup would fit. A process's own size differs a little from run to run.
Needs least_budgets(const HardwareBudget& hardware, const Record& record) {
  HardwareBudget larger = hardware;
  larger.device_bytes =
      std::max(hardware.device_bytes, rounded_up(hardware.device_bytes_for(needs_of(hardware, record).device)));
  const Needs needs = needs_of(larger, record); // A small simulated GPU may have grown into one that has CUDA.
  const std::int64_t reserve = larger.host_bytes - larger.usable_host_bytes();
  return {rounded_up(hardware.device_bytes_for(needs.device)),
          rounded_up(needs.host + reserve + (16 * kMiB * hardware.local_ranks)), needs.disk};
}

Json choices_of(const Setup& setup) {
  const Config& config = setup.config;
  const auto size = [](std::optional<std::int64_t> bytes) { return bytes ? Json(*bytes) : Json(); };
  return {{"zero_stage", config.zero_stage.value_or(3)},
          {"offload_optimizer_device", name_of(config.offload_optimizer_device)},
          {"offload_param_device", name_of(config.offload_param_device)},
          {"offload_activation_device", name_of(config.offload_activation_device)},
          {"frozen_host_memory", size(config.frozen_host_memory)},
          {"optimizer_host_memory", size(config.optimizer_host_memory)},
          {"device_update_share", config.device_update_share.value_or(0)},
          {"gradient_queue", config.gradient_queue.value_or(0)},
          {"gradient_accumulation_steps", config.gradient_accumulation_steps},
          {"micro_batch", setup.choices.micro_batch},
          {"recompute", setup.choices.recompute},
          {"kept_products", setup.kept_products},
          {"tradeoffs", setup.choices.tradeoffs},
          {"weight_cache", setup.caches}};
}

std::string list_homes(const Holdings& bytes) {
  std::multimap<std::int64_t, std::string, std::greater<>> largest_first;
  for (const auto& [purpose, size] : bytes) {
    if (size > total(bytes) / 200) {
      largest_first.emplace(size, fmt::format("{} {}", name_of(purpose), format_bytes(size)));
    }
  }
  std::vector<std::string> items;
  for (const auto& entry : largest_first) {
    items.push_back(entry.second);
  }
  return items.empty() ? "nothing" : fmt::to_string(fmt::join(items, ", "));
}

std::string describe_setup(const Question& question, const Setup& setup) {
  const Config& config = setup.config;
  const bool is_script = question.hardware.is_script;
  std::string text = is_script ? "  Step:    the script's own"
                               : fmt::format("  Step:    {} x {} samples", config.gradient_accumulation_steps,
                                             setup.choices.micro_batch);
  if (question.hardware.ranks > 1) {
    text += fmt::format(" on each of {} ranks, ZeRO stage {}", question.hardware.ranks, config.zero_stage.value_or(3));
  }
  if (is_script) {
    return text + "\n";
  }
  text += setup.choices.recompute ? ", activations recomputed" : ", activations kept";
  text += config.offload_activation_device == Offload::Cpu ? " from the host" : "";
  text += setup.kept_products > 0 ? ", with their costliest products kept\n" : "\n";
  if (const double share = config.device_update_share.value_or(0); share > 0) {
    text += fmt::format(
        "  Update:  {:.0f}%, to the nearest bucket, streamed through the device, the rest on the host\n", 100 * share);
  }
  return text;
}

std::string tabulate(const Question& question, const Verdict& verdict) {
  const HardwareBudget& hardware = question.hardware;
  const PhaseRecord& step = *verdict.record.phase(kTrainingPhase);
  std::string text = describe_setup(question, verdict.setup);
  Holdings on_device = step.on_device;
  on_device[Purpose::Activations] += step.device_peak - total(step.on_device);
  on_device[Purpose::Fragmentation] = step.fragmentation(hardware);
  Holdings on_host = step.on_host;
  for (const auto& [purpose, size] : hardware.on_cpu() ? on_device : Holdings()) {
    on_host[purpose] += size;
  }
  text += hardware.on_cpu() ? "" : "  Device:  " + list_homes(on_device) + "\n";
  text += "  Host:    " + list_homes(on_host) + "\n";
  text += total(verdict.record.on_disk) > 0 ? "  Disk:    " + list_homes(verdict.record.on_disk) + "\n" : "";

  const auto row = [&](const std::string& name, const std::string& device, const std::string& host,
                       const std::string& disk, const std::string& seconds) {
    text += fmt::format("  {:<14}", name) + (hardware.on_cpu() ? "" : fmt::format("{:>11}", device));
    text += fmt::format("{:>11}", host);
    text += verdict.fits ? fmt::format("{:>14}", disk) : "";
    text += verdict.fits && !hardware.on_cpu() ? fmt::format("{:>10}\n", seconds) : "\n";
  };
  row("Phase", "Device", "Host", "Disk traffic", "Seconds");
  for (const PhaseRecord& phase : verdict.record.phases) {
    const Needs needs = needs_of(hardware, phase);
    row(phase.name, format_bytes(needs.device), format_bytes(needs.host),
        phase.disk_bytes > 0 ? format_bytes(std::llround(phase.disk_bytes)) : "-",
        phase.seconds > 0 ? fmt::format("{:.2f}", seconds_of(hardware, verdict, phase)) : "-");
  }
  text += fmt::format("  {:<14}", "Usable") +
          (hardware.on_cpu() ? "" : fmt::format("{:>11}", format_bytes(hardware.usable_device_bytes())));
  text += fmt::format("{:>11}\n", format_bytes(std::max<std::int64_t>(hardware.usable_host_bytes(), 0)));
  if (!hardware.on_cpu()) {
    text += fmt::format(
        "  In reserve for CUDA's context and workspaces: {} of the device's {}, {} of the host's {}.\n",
        format_bytes(hardware.device_bytes - hardware.usable_device_bytes()), format_bytes(hardware.device_bytes),
        format_bytes(hardware.host_bytes - hardware.usable_host_bytes()), format_bytes(hardware.host_bytes));
  }
  return text;
}

std::string advise(const Question& question, const Verdict& verdict) {
  const HardwareBudget& hardware = question.hardware;
  const Config& asked = question.asked;
  const Needs needs = needs_of(hardware, verdict.record);
  const Needs least = least_budgets(hardware, verdict.record);
  const bool device_short = needs.device > hardware.usable_device_bytes();
  const bool disk_short = needs.disk > question.free_disk;
  const bool host_short = needs.host > hardware.usable_host_bytes() || (!device_short && !disk_short);

  std::vector<std::string> wants;
  std::vector<std::string> remedies;
  if (device_short) {
    // No flag gives a real GPU more than it has.
    const bool card_short = hardware.device == DeviceKind::Cuda && asked.device_memory != hardware.device_bytes;
    wants.push_back(card_short ? fmt::format("a GPU with room for a budget of {}, where this one has {}",
                                             format_bytes(least.device), format_bytes(hardware.device_bytes))
                               : "--device_memory " + as_flag(least.device));
    for (const auto& [flag, place] : {std::pair{"--offload_optimizer_device", asked.offload_optimizer_device},
                                      std::pair{"--offload_param_device", asked.offload_param_device}}) {
      if (place == Offload::None) {
        remedies.push_back(std::string(flag) + " cpu");
      }
    }
  }
  if (host_short) {
    wants.push_back("--host_memory " + as_flag(least.host));
    const Holdings& held = verdict.record.phase(kTrainingPhase)->on_host;
    if (asked.device_update_share > 0 && !hardware.is_script) {
      remedies.emplace_back("--nvme_path DIR with --device_update_share 0, to keep state on disk");
    } else if (asked.nvme_path.empty() && !hardware.is_script) {
      remedies.emplace_back("--nvme_path DIR, to keep state on disk");
    } else if (hardware.is_script && asked.offload_optimizer_device != Offload::Nvme &&
               4 * total(held, {Purpose::OptimizerState}) * hardware.local_ranks > needs.host) {
      remedies.emplace_back("--offload_optimizer_device nvme --nvme_path DIR, to keep AdamW's state on disk");
    }
    if (asked.zero_stage == 0 && hardware.ranks > 1) {
      remedies.emplace_back("--zero_stage 3");
    }
  }
  if (disk_short) {
    wants.push_back(fmt::format("{} free in {}, which has {}", format_bytes(needs.disk), asked.nvme_path,
                                format_bytes(question.free_disk)));
  }
  std::string text = fmt::format("The least that would do is {}.", fmt::join(wants, " and "));
  return remedies.empty() ? text
                          : text + fmt::format(" Or, with the same result, pass {}.", fmt::join(remedies, " or "));
}

} // namespace

std::string to_json(const Question& question, const Verdict& verdict) {
  const HardwareBudget& hardware = question.hardware;
  const Record& record = verdict.record;
  Json json{{"version", kVersion},
            {"fits", nullptr},
            {"peak_device_bytes", nullptr},
            {"peak_host_bytes", nullptr},
            {"disk_bytes_per_step", nullptr},
            {"ranks", hardware.ranks},
            {"choices", choices_of(verdict.setup)}};
  if (record.phases.empty()) {
    return json.dump(2) + "\n";
  }
  const auto on_card = [&](const auto& value) { return hardware.on_cpu() ? Json() : Json(value); };
  const Needs needs = needs_of(hardware, record);
  const PhaseRecord& step = *record.phase(kTrainingPhase);
  json["fits"] = verdict.fits;
  json["peak_device_bytes"] = on_card(needs.device);
  json["peak_host_bytes"] = needs.host;
  if (verdict.fits) {
    json["disk_bytes_per_step"] = std::llround(step.disk_bytes) * hardware.local_ranks;
    json["seconds_per_step"] = on_card(seconds_of(hardware, verdict, step));
    json["bottleneck"] = on_card(bottleneck(hardware, verdict));
    for (const Part& part : parts_of(hardware, verdict)) {
      json["busy_seconds"][part.key] = on_card(part.seconds);
    }
  } else {
    const Needs least = least_budgets(hardware, record);
    json["least_device_memory"] = least.device;
    json["least_host_memory"] = least.host;
  }
  json["trained_elements"] = record.trained_elements;
  json["card"] = on_card(hardware.card);
  json["device_memory"] = on_card(hardware.device_bytes);
  json["device_reserve_bytes"] = on_card(hardware.device_bytes - hardware.usable_device_bytes());
  json["host_memory"] = hardware.host_bytes;
  json["host_reserve_bytes"] = hardware.host_bytes - hardware.usable_host_bytes();
  json["homes"] = {
      {"device", by_name(step.on_device)}, {"host", by_name(step.on_host)}, {"disk", by_name(record.on_disk)}};
  for (const PhaseRecord& phase : record.phases) {
    const Needs own = needs_of(hardware, phase);
    json["phases"][phase.name] = {{"peak_device_bytes", on_card(own.device)}, {"peak_host_bytes", own.host}};
    if (verdict.fits) {
      json["phases"][phase.name]["disk_bytes"] = std::llround(phase.disk_bytes) * hardware.local_ranks;
      json["phases"][phase.name]["seconds"] = on_card(seconds_of(hardware, verdict, phase));
    }
  }
  return json.dump(2) + "\n";
}

std::string summarize(const Question& question, const Verdict& verdict) {
  if (!verdict.fits) {
    return "This run does not fit, even like this:\n" + tabulate(question, verdict) + advise(question, verdict);
  }
  std::string text = "This run fits:\n" + tabulate(question, verdict);
  if (!question.hardware.on_cpu()) {
    text += fmt::format("  Seconds are modelled on the profile {}; training's are one step's. The bottleneck is {}.\n",
                        question.hardware.card, bottleneck(question.hardware, verdict));
  }
  text.pop_back();
  return text;
}

std::optional<StoredPlan> from_json(const std::string& text, const Config& asked) try {
  const Json json = Json::parse(text);
  if (json.at("version").get<int>() > kVersion) {
    return std::nullopt;
  }
  const Json& choices = json.at("choices");
  StoredPlan plan{.ranks = json.at("ranks"),
                  .trained_elements = json.value("trained_elements", std::int64_t{0}),
                  .setup = {.config = asked}};
  if (!json.at("fits").is_null()) {
    plan.fits = json.at("fits").get<bool>();
  }
  Config& config = plan.setup.config;
  config.zero_stage = choices.at("zero_stage").get<int>();
  config.gradient_accumulation_steps = choices.at("gradient_accumulation_steps");
  for (const char* name : {"offload_optimizer_device", "offload_param_device", "offload_activation_device"}) {
    config.set(name, choices.at(name).get<std::string>());
  }
  const auto size = [&](const char* name) {
    return choices.at(name).is_null() ? std::nullopt : std::optional(choices.at(name).get<std::int64_t>());
  };
  config.frozen_host_memory = size("frozen_host_memory");
  config.optimizer_host_memory = size("optimizer_host_memory");
  config.device_update_share = choices.value("device_update_share", 0.0);
  config.gradient_queue = choices.value("gradient_queue", std::int64_t{0});
  config.validate();
  plan.setup.choices = {choices.at("micro_batch"), choices.at("recompute"), choices.at("tradeoffs").get<Bytes>()};
  plan.setup.caches = choices.at("weight_cache").get<Bytes>();
  plan.setup.kept_products = choices.value("kept_products", 0.0); // Version 1 has none.
  return plan;
} catch (const Json::exception&) {
  return std::nullopt;
} catch (const InputError&) {
  return std::nullopt;
}

} // namespace dt::runtime
