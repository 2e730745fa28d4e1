#include "runtime/optim/update_rule.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <array>
#include <cmath>

#include "dt/errors.h"
#include "offload/range.h"

namespace dt::runtime {

std::vector<RuleKind>& rule_kinds() {
  static std::vector<RuleKind> kinds{adamw_rule, adamw_8bit_rule, external_rule};
  return kinds;
}

std::string rule_name(const OptimizerOptions& options) {
  constexpr std::array kStates{"Fp32", "EightBit", "EightBitSr"};
  return options.rule == "adamw" ? kStates.at(static_cast<std::size_t>(options.state)) : options.rule;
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
        rule->check(group);
      }
      return *rule;
    }
  }
  throw InputError(fmt::format(R"(dt has no update rule "{}" with that `state`. Choose "adamw".)", first.rule));
}

void UpdateRule::check(const OptimizerOptions& options) const {
  const auto require = [](bool holds, const char* name, double value, const char* range) {
    if (!holds || !std::isfinite(value)) {
      throw InputError(fmt::format("the optimizer's {} is {}, but must be {}.", name, value, range));
    }
  };
  require(options.lr >= 0, "learning rate", options.lr, "0 or more");
  require(options.beta1 >= 0 && options.beta1 < 1, "beta1", options.beta1, "from 0 to below 1");
  require(options.beta2 >= 0 && options.beta2 < 1, "beta2", options.beta2, "from 0 to below 1");
  require(options.eps >= 0, "epsilon", options.eps, "0 or more");
  require(options.weight_decay >= 0, "weight decay", options.weight_decay, "0 or more");
}

void UpdateRule::step_on_host(offload::HostKernels& /*kernels*/, std::span<const HostRun> runs) const {
  using offload::kAlignment;
  const std::vector<StateArray> layout = arrays();
  for (const HostRun& host : runs) {
    const std::int64_t count = offload::round_up(host.master.count, kAlignment);
    TensorRun run{
        .options = host.options,
        .step = host.step,
        .weights = at::zeros({count}, at::kFloat),
        .gradient = at::from_blob(host.gradient, {count}, host.gradient_type).to(at::kFloat).mul(host.gradient_factor),
        .block_indices = at::arange(host.first / kAlignment, (host.first + count) / kAlignment, at::kInt)};
    for (std::size_t index = 0; index < layout.size(); ++index) {
      run.arrays.push_back(at::from_blob(host.arrays[index], {count / layout[index].block}, layout[index].dtype));
    }
    while (run.scratch.size() < scratch_count(at::kFloat)) {
      run.scratch.push_back(at::empty_like(run.gradient));
    }
    offload::load_masters(host.master, run.weights.data_ptr<float>());
    step(run);
    offload::store_masters(host.master, run.weights.const_data_ptr<float>());
  }
}

} // namespace dt::runtime
