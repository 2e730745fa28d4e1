#include "runtime/optim/update_rule.h"

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "dt/errors.h"

namespace dt::runtime {

std::vector<RuleKind>& rule_kinds() {
  static std::vector<RuleKind> kinds{adamw_rule, adamw_8bit_rule, adafactor_rule, prodigy_rule, external_rule};
  return kinds;
}

std::string rule_name(const OptimizerOptions& options) {
  constexpr std::array kStates{"Fp32", "EightBit", "EightBitSr", "Fp32Sr"};
  const char* state = kStates.at(static_cast<std::size_t>(options.state));
  if (options.rule == "adamw") {
    return state;
  }
  return options.state == StateType::Fp32 ? options.rule : fmt::format("{} with {}", options.rule, state);
}

const UpdateRule& rule_for(const std::vector<OptimizerOptions>& groups) {
  const OptimizerOptions& first = groups.front();
  for (const RuleKind kind : rule_kinds()) {
    if (const UpdateRule* rule = kind(first)) {
      for (const OptimizerOptions& group : groups) {
        if (kind(group) != rule) {
          throw InputError(
              fmt::format("one optimizer's groups ask for {} and {}. Give them all the same `state` and `rule`, or "
                          "prepare an optimizer for each.",
                          rule_name(first), rule_name(group)));
        }
        if (group.rule != Prodigy::kRule && group.prodigy != ProdigyOptions()) {
          throw InputError(fmt::format(
              R"(the rule "{}" does not read the `prodigy` settings. Leave them out, or choose Prodigy.)", group.rule));
        }
        rule->check(group);
      }
      rule->check_together(groups);
      return *rule;
    }
  }
  if (first.state == StateType::Fp32Sr) {
    throw InputError(R"(only Adafactor has the state fp32_sr. Choose "adafactor", or 8bit_sr with "adamw".)");
  }
  if (first.state != StateType::Fp32) {
    throw InputError(fmt::format(
        R"(dt has no update rule "{}" with 8-bit state. Leave its `state` at fp32, or choose "adamw".)", first.rule));
  }
  throw InputError(fmt::format(R"(dt has no update rule "{}". Choose "adamw", "adafactor" or "prodigy".)", first.rule));
}

void UpdateRule::require(bool holds, const char* name, double value, const char* range) {
  if (!holds || !std::isfinite(value)) {
    throw InputError(fmt::format("the optimizer's {} is {}, but must be {}.", name, value, range));
  }
}

void UpdateRule::check(const OptimizerOptions& options) const {
  require(options.lr >= 0, "learning rate", options.lr, "0 or more");
  require(options.beta1 >= 0 && options.beta1 < 1, "beta1", options.beta1, "from 0 to below 1");
  require(options.beta2 >= 0 && options.beta2 < 1, "beta2", options.beta2, "from 0 to below 1");
  require(options.eps >= 0, "epsilon", options.eps, "0 or more");
  require(options.weight_decay >= 0, "weight decay", options.weight_decay, "0 or more");
}

} // namespace dt::runtime
