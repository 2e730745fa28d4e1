#include "examples/training/run_record.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "dt/errors.h"

namespace dt::examples {
namespace {

constexpr int kFormat = 2;

} // namespace

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Trait, forms, binding)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunRecord, step, updates, seed, global_batch, samples, data_digest, rates, plan,
                                   traits)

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
    return json;
  } catch (const nlohmann::json::exception&) {
    throw InputError(origin + " was not written by a built-in trainer. Resume it with the program that wrote it.");
  }
}

std::vector<std::string> RunRecord::other_inputs_than(const RunRecord& saved) const {
  if (saved.traits.empty()) {
    return {"the checkpoint is too old to show which base model, alpha, images and captions it was trained with."};
  }
  std::vector<std::string> lines;
  for (const auto& [name, now] : traits) {
    const auto then = saved.traits.find(name);
    if (then == saved.traits.end() || std::ranges::find_first_of(now.forms, then->second.forms) != now.forms.end()) {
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
