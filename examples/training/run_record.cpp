#include "examples/training/run_record.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/json.h"
#include "base/text.h"
#include "dt/errors.h"
#include "examples/support/flags.h"

namespace dt::examples {
namespace {

constexpr int kFormat = 3;

/// These patterns match the flags that are not recorded.
constexpr auto kUnrecordedFlags = std::to_array<const char*>(
    {// These say where things are. Models and data are known by their content, so they may move.
     "*_dir", "*_path", "dataset_name", "jsonl_for_train", "tokenizer_name", "revision", "variant",
     // These concern only what is written, shown or sent. One of them is a secret.
     "checkpoint*", "resume_from_checkpoint", "output_*", "save_*", "skip_save_*", "upcast_before_saving", "validate_*",
     "validation_*prompt", "validation_image", "validation_*steps", "validation_epochs", "validation_scheduler",
     "num_validation_images", "report_to", "tracker_*", "push_to_hub", "hub_*",
     // These change only time and memory.
     "dataloader_num_workers", "gradient_checkpointing", "micro_batch_size",
     // RunRecord::changes_from() compares what follows from these.
     "max_train_steps", "num_train_epochs", "seed", "train_batch_size"});

/// An added token's weights are known only by its place in this list.
constexpr std::string_view kBindingFlag = "placeholder_token";

Trait as_trait(const FlagValues& flags, const std::string& name) {
  const auto value = flags.find(name);
  return {{value != flags.end() ? value->second : "unset"}, name == kBindingFlag};
}

} // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Trait, forms, binding)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunRecord, step, updates, seed, global_batch, samples, data_digest, rates, plan,
                                   traits, flags)

std::string RunRecord::to_json() const {
  nlohmann::json json = *this;
  json["format"] = kFormat;
  return json.dump();
}

RunRecord RunRecord::from_json(const std::string& text, const std::string& origin) {
  try {
    auto json = parse_json(text);
    if (json.at("format") > kFormat) {
      throw InputError(origin + " was written by a later release of dt. Update dt.");
    }
    json.emplace("traits", Traits());
    json.emplace("flags", FlagValues());
    return json;
  } catch (const nlohmann::json::exception&) {
    throw InputError(origin + " was not written by a built-in trainer. Resume it with the program that wrote it.");
  }
}

FlagValues flags_to_record(const Flags& flags) {
  FlagValues values;
  for (const auto& [name, value] : flags.effective_settings()) {
    const char* flag = name.c_str();
    if (std::ranges::none_of(kUnrecordedFlags, [&](const char* pattern) { return ::fnmatch(pattern, flag, 0) == 0; })) {
      values[name] = printable(value);
    }
  }
  return values;
}

std::vector<std::string> other_traits(const Traits& traits, const Traits& saved) {
  std::vector<std::string> lines;
  for (const auto& [name, now] : traits) {
    const auto then = saved.find(name);
    if (then == saved.end() || std::ranges::find_first_of(now.forms, then->second.forms) != now.forms.end()) {
      continue;
    }
    const std::string change =
        name.starts_with("--")
            ? fmt::format("{} is {}, and was {}.", name, fmt::join(now.forms, " "), fmt::join(then->second.forms, " "))
            : fmt::format("the checkpoint was trained with other {}.", name);
    if (now.binding) {
      throw InputError(
          fmt::format("--resume_from_checkpoint: {} Its weights would mean something else. Pass what that run had, or "
                      "leave the flag out to start anew.",
                      change));
    }
    lines.push_back(change);
  }
  return lines;
}

std::vector<std::string> RunRecord::other_inputs_than(const RunRecord& saved) const {
  if (saved.traits.empty()) {
    return {"the checkpoint is too old to show which base model, alpha, images and captions it was trained with."};
  }
  Traits now = traits;
  Traits then = saved.traits;
  if (!saved.flags.empty()) {
    // A trait of a flag's name holds the value that is in force, so it stays.
    for (const FlagValues* side : {&flags, &saved.flags}) {
      for (const auto& [name, value] : *side) {
        now.emplace("--" + name, as_trait(flags, name));
        then.emplace("--" + name, as_trait(saved.flags, name));
      }
    }
  }
  return other_traits(now, then);
}

std::vector<std::string> RunRecord::changes_from(const RunRecord& saved) const {
  constexpr const char* kOtherSamples = "The steps count on, but take other samples than that run would have.";
  std::vector<std::string> lines;
  if (seed != saved.seed) {
    lines.push_back(fmt::format("--seed is {}, and was {}. {}", seed, saved.seed, kOtherSamples));
  }
  if (global_batch != saved.global_batch) {
    lines.push_back(fmt::format("the global batch (ranks x batch size x accumulation) is {}, and was {}. {}",
                                global_batch, saved.global_batch, kOtherSamples));
  }
  if (data_digest != saved.data_digest) {
    lines.push_back(fmt::format("the data set has changed: it has {} samples, and had {}{}. {}", samples, saved.samples,
                                samples == saved.samples ? " of other names or shapes" : "", kOtherSamples));
  }
  const auto close = [](double left, double right) { return std::abs(left - right) <= 1e-9 * std::abs(right); };
  const auto [now, then] = std::ranges::mismatch(rates, saved.rates, close);
  if (now != rates.end() && then != saved.rates.end()) {
    lines.push_back(fmt::format(
        "the learning rate, its schedule or the schedule's length has changed. The new one applies, {} updates in.",
        saved.updates));
  }
  return lines;
}

} // namespace dt::examples
