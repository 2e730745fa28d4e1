#include "runtime/autograd/gradient_tap.h"

#include <torch/csrc/autograd/function.h>

#include <algorithm>
#include <unordered_set>
#include <utility>
#include <vector>

namespace dt::runtime {
namespace {

using torch::autograd::variable_list;

// A hook on the node, not on the tensor: the tensor's hooks stay silent when the gradient is undefined, and its bucket
// would then hold up all later ones until backward ends.
class TakeGradient final : public torch::autograd::FunctionPostHook {
 public:
  TakeGradient(at::Tensor parameter, GradientTap::Sink sink)
      : parameter_(std::move(parameter)), sink_(std::move(sink)) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    sink_(std::exchange(parameter_.mutable_grad(), at::Tensor()));
    return outputs;
  }

 private:
  at::Tensor parameter_;
  GradientTap::Sink sink_;
};

} // namespace

struct GradientTap::State {
  torch::autograd::Edge edge; // A parameter holds its node only weakly.
  std::uintptr_t hook = 0;
};

GradientTap::GradientTap(const at::Tensor& parameter, Sink sink) : state_(std::make_unique<State>()) {
  state_->edge = torch::autograd::impl::gradient_edge(parameter);
  state_->hook = state_->edge.function->add_post_hook(std::make_unique<TakeGradient>(parameter, std::move(sink)));
}

GradientTap::~GradientTap() {
  state_->edge.function->del_post_hook(state_->hook);
}

const void* GradientTap::key() const {
  return state_->edge.function.get();
}

std::unordered_map<const void*, std::uint64_t> gradient_schedule(const std::vector<at::Tensor>& roots) {
  std::unordered_map<const void*, std::uint64_t> schedule;
  std::vector<const torch::autograd::Node*> pending;
  std::unordered_set<const torch::autograd::Node*> seen;
  for (const at::Tensor& root : roots) {
    if (root.grad_fn()) {
      pending.push_back(root.grad_fn().get());
    }
  }
  while (!pending.empty()) {
    const torch::autograd::Node* node = pending.back();
    pending.pop_back();
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      const torch::autograd::Node* next = edge.function.get();
      if (next != nullptr && next->next_edges().empty()) {
        std::uint64_t& last = schedule.try_emplace(next, node->sequence_nr()).first->second;
        last = std::min(last, node->sequence_nr());
      } else if (next != nullptr && seen.insert(next).second) {
        pending.push_back(next);
      }
    }
  }
  return schedule;
}

} // namespace dt::runtime
