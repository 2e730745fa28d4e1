#include "dt/errors.h"
#include "dt/interop.h"
#include "runtime/optim/update_rule.h"

namespace dt::runtime {
namespace {

/// The rule of an optimizer whose own code updates the weights, and keeps the state.
class ExternalRule final : public UpdateRule {
 public:
  [[nodiscard]] std::vector<StateArray> arrays() const override { return {}; }

  void step(const TensorRun& /*run*/) const override {
    throw InputError("the engine cannot step an optimizer whose rule is \"external\". Write to its weights instead.");
  }
};

} // namespace

const UpdateRule* external_rule(const OptimizerOptions& options) {
  static const ExternalRule kRule;
  return options.rule == interop::kExternalRule ? &kRule : nullptr;
}

} // namespace dt::runtime
