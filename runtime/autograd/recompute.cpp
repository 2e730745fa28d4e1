#include "dt/recompute.h"

#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "runtime/autograd/host_activations.h"
#include "runtime/autograd/kept_products.h"

// The function runs once with autograd on, only to learn which parameters it uses, and its graph is dropped. One node
// takes the graph's place, with an edge to each input and to each of those parameters. So a parameter's gradient
// arrives once, in the outer backward, exactly as it would without recomputation.

namespace dt {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// The states of the default generators: the CPU's, and those of the devices that some tensors are on.
class RandomState {
 public:
  explicit RandomState(const variable_list& tensors) {
    add(c10::kCPU);
    for (const at::Tensor& tensor : tensors) {
      add(tensor.device());
    }
  }

  /// Trades these states for the generators' own. A second call undoes it.
  void swap() {
    for (auto& [generator, state] : states_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(std::exchange(state, generator.get_state()));
    }
  }

 private:
  void add(c10::Device device) {
    if (std::ranges::find(devices_, device) == devices_.end()) {
      devices_.push_back(device);
      at::Generator generator = at::globalContext().defaultGenerator(device);
      const std::scoped_lock lock(generator.mutex());
      states_.emplace_back(generator, generator.get_state());
    }
  }

  std::vector<c10::Device> devices_;
  std::vector<std::pair<at::Generator, at::Tensor>> states_;
};

struct Replay : torch::CustomClassHolder {
  Replay(Recomputable body, const variable_list& inputs)
      : function(std::move(body)),
        input_count(inputs.size()),
        products(runtime::KeptProducts::for_call(inputs)),
        random(inputs) {}

  [[nodiscard]] variable_list run(const variable_list& inputs) const {
    const runtime::KeptProducts::Run run(products.get());
    return function(inputs);
  }

  Recomputable function;
  std::size_t input_count;
  std::unique_ptr<runtime::KeptProducts> products;
  RandomState random;
  at::ThreadLocalState thread_state; // Autocast and the like, as they were in forward.
  variable_list parameters;
  std::weak_ptr<runtime::StowedInputs> stowed;
};

variable_list cut_from_graph(const variable_list& tensors) {
  variable_list leaves;
  for (const at::Tensor& tensor : tensors) {
    leaves.push_back(tensor.detach().requires_grad_(tensor.requires_grad()));
  }
  return leaves;
}

/// The leaves that `outputs` depend on, other than `inputs`. Nodes numbered before `first_node` are not the function's.
variable_list parameters_behind(const variable_list& outputs, const variable_list& inputs, std::uint64_t first_node) {
  variable_list parameters;
  torch::autograd::edge_list pending;
  for (const at::Tensor& output : outputs) {
    if (output.requires_grad()) {
      pending.push_back(torch::autograd::impl::gradient_edge(output));
    }
  }
  torch::autograd::edge_list kept; // Holds the nodes, so that no address in `seen` is reused.
  std::unordered_set<torch::autograd::Node*> seen;
  while (!pending.empty()) {
    torch::autograd::Node* node = kept.emplace_back(std::move(pending.back())).function.get();
    pending.pop_back();
    if (node == nullptr || !seen.insert(node).second) {
      continue;
    }
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) {
      if (std::ranges::none_of(inputs, [&](const at::Tensor& input) { return input.is_same(leaf->variable); })) {
        parameters.push_back(leaf->variable);
      }
      continue;
    }
    TORCH_CHECK(node->sequence_nr() >= first_node, "dt::recompute: the function captured the result of ", node->name(),
                ", which requires a gradient. Pass that tensor as one of the inputs instead.");
    pending.insert(pending.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return parameters;
}

struct Call {
  c10::intrusive_ptr<Replay> replay;
  variable_list results;
  /// This is null unless some inputs wait on the host.
  std::shared_ptr<runtime::StowedInputs> stowed;
};

/// An empty tensor that owns `stowed`. Saved for backward, it lets go when the inputs themselves would have.
at::Tensor ticket_for(const std::shared_ptr<runtime::StowedInputs>& stowed) {
  return at::from_blob(stowed.get(), {0}, [stowed](void*) {}, at::kByte);
}

class Recompute : public torch::autograd::Function<Recompute> {
 public:
  /// `edges` is the inputs, then the parameters.
  static variable_list forward(AutogradContext* context, at::TensorList edges, Call* call) {
    context->set_materialize_grads(false);
    variable_list saved = edges.slice(0, call->replay->input_count).vec();
    const variable_list products = call->replay->products ? call->replay->products->take() : variable_list();
    saved.insert(saved.end(), products.begin(), products.end());
    if (call->stowed) {
      call->stowed->add_results(products, call->replay->input_count);
      call->stowed->take_from(saved);
      saved.push_back(ticket_for(call->stowed));
      call->replay->stowed = call->stowed;
    }
    context->save_for_backward(std::move(saved));
    context->saved_data["replay"] = c10::IValue::make_capsule(call->replay);
    variable_list outputs;
    variable_list constant;
    for (const at::Tensor& result : call->results) {
      outputs.push_back(result.tensor_data());
      if (!result.requires_grad()) {
        constant.push_back(outputs.back());
      }
    }
    context->mark_non_differentiable(constant);
    return outputs;
  }

  static variable_list backward(AutogradContext* context, variable_list output_gradients) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "dt::recompute has no second derivative. Call the function directly.");
    const auto replay = c10::static_intrusive_pointer_cast<Replay>(context->saved_data.at("replay").toCapsule());
    variable_list edges = context->get_saved_variables();
    if (const auto stowed = replay->stowed.lock()) {
      edges.pop_back();
      stowed->give_back(edges);
    }
    give_products_back(*replay, edges);
    edges = cut_from_graph(edges);
    const variable_list results = run_again(*replay, edges);
    edges.insert(edges.end(), replay->parameters.begin(), replay->parameters.end());

    variable_list roots;
    variable_list root_gradients;
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (output_gradients.at(index).defined() && results[index].requires_grad()) {
        roots.push_back(results[index]);
        root_gradients.push_back(std::move(output_gradients[index]));
      }
    }
    variable_list gradients(edges.size() + 1); // The last is for `call`.
    if (roots.empty()) {
      return gradients;
    }
    variable_list wanted;
    std::ranges::copy_if(edges, std::back_inserter(wanted), [](const auto& edge) { return edge.requires_grad(); });
    const variable_list found = torch::autograd::grad(roots, wanted, root_gradients, /*retain_graph=*/false,
                                                      /*create_graph=*/false, /*allow_unused=*/true);
    auto next = found.begin();
    for (std::size_t index = 0; index < edges.size(); ++index) {
      if (edges[index].requires_grad()) {
        gradients[index] = *next++;
      }
    }
    return gradients;
  }

 private:
  /// Takes them from the end of what was saved. A graph that is retained needs them again as they are.
  static void give_products_back(const Replay& replay, variable_list& saved) {
    variable_list products;
    for (const at::Tensor& kept : at::TensorList(saved).slice(replay.input_count)) {
      products.push_back(torch::autograd::get_current_graph_task_keep_graph()
                             ? at::empty_strided(kept.sizes(), kept.strides(), kept.options()).copy_(kept)
                             : kept.variable_data());
    }
    saved.resize(replay.input_count);
    if (replay.products) {
      replay.products->give_back(std::move(products));
    }
  }

  static variable_list run_again(const Replay& replay, const variable_list& inputs) {
    const at::ThreadLocalStateGuard thread_state(replay.thread_state);
    RandomState random = replay.random;
    random.swap();
    try {
      variable_list results = replay.run(inputs);
      random.swap();
      return results;
    } catch (...) {
      random.swap();
      throw;
    }
  }
};

} // namespace

std::vector<at::Tensor> recompute(Recomputable function, const std::vector<at::Tensor>& inputs) {
  if (!at::GradMode::is_enabled()) {
    return function(inputs);
  }
  const auto defined = [](const at::Tensor& tensor) { return tensor.defined(); };
  TORCH_CHECK(std::ranges::all_of(inputs, defined), "dt::recompute: an input is undefined. Leave it out.");
  Call call{c10::make_intrusive<Replay>(std::move(function), inputs), {}, runtime::HostActivations::stow(inputs)};
  const variable_list leaves = cut_from_graph(inputs);
  const std::uint64_t first_node = at::sequence_number::peek();
  call.results = call.replay->run(leaves);
  TORCH_CHECK(std::ranges::all_of(call.results, defined), "dt::recompute: a result is undefined. Leave it out.");
  call.replay->parameters = parameters_behind(call.results, leaves, first_node);

  variable_list edges = inputs;
  edges.insert(edges.end(), call.replay->parameters.begin(), call.replay->parameters.end());
  return Recompute::apply(at::TensorList(edges), &call);
}

} // namespace dt
