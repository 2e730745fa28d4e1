#include "runtime/paging/model_inventory.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>

#include "dt/errors.h"
#include "runtime/paging/module_tensors.h"
#include "runtime/paging/paged_storage.h"

namespace dt::runtime {
namespace {

using Index = std::unordered_map<const c10::TensorImpl*, std::size_t>;

bool is_managed(const at::Tensor& tensor) {
  const PagedStorage* storage = PagedStorage::of(tensor);
  return storage != nullptr && storage->source != nullptr;
}

bool is_away(const at::Tensor& tensor) {
  const PagedStorage* storage = PagedStorage::of(tensor);
  return storage != nullptr ? !storage->has_memory() : tensor.storage().data() == nullptr;
}

/// Adds the tensors that `list` lacks. A tied tensor is found in the weights under any of its names.
void enlist(const std::vector<NamedTensor>& tensors, const ModelOptions& options, at::ScalarType dtype,
            std::vector<Incoming>& list, Index& index) {
  for (const auto& [name, tensor] : tensors) {
    if (is_managed(tensor)) {
      continue;
    }
    const auto [entry, added] = index.try_emplace(tensor.unsafeGetTensorImpl(), list.size());
    if (added) {
      list.push_back({tensor, name, tensor.is_floating_point() ? dtype : tensor.scalar_type()});
    }
    Incoming& incoming = list[entry->second];
    if (!incoming.stored && options.weights && options.weights->contains(name)) {
      incoming.stored = options.weights->at(name);
      if (at::IntArrayRef(incoming.stored->shape) != tensor.sizes()) {
        throw InputError(fmt::format(
            "{} has the shape [{}] in {}, but the model expects [{}]. The weights and the configuration belong to "
            "different models.",
            name, fmt::join(incoming.stored->shape, ", "), incoming.stored->origin, fmt::join(tensor.sizes(), ", ")));
      }
    }
  }
}

void require_values(Incoming& parameter, const ModelOptions& options) {
  if (parameter.stored) {
    return;
  }
  if (options.weights) {
    parameter.stored = options.weights->at(parameter.name); // Throws, naming the file.
  }
  if (const PagedStorage* storage = PagedStorage::of(parameter.tensor); storage != nullptr && storage->is_empty()) {
    throw InputError(fmt::format("{} is empty. Give the engine its values in ModelOptions::weights.", parameter.name));
  }
}

void assign_groups(const std::vector<ParameterGroup>& groups, std::vector<Incoming>& parameters, const Index& index) {
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const at::Tensor& tensor : groups[group].parameters) {
      const auto found = index.find(tensor.unsafeGetTensorImpl());
      if (found == index.end()) {
        throw InputError(fmt::format(
            is_managed(tensor)
                ? fmt::runtime("a parameter of group {} already belongs to an engine. Give each model to the engine "
                               "once, and where models share parameters, prepare the trained one first.")
                : fmt::runtime("a tensor of group {} is no parameter of the models given with it. Add its module."),
            group));
      }
      Incoming& parameter = parameters[found->second];
      if (parameter.group.value_or(group) != group) {
        throw InputError(
            fmt::format("{} is in groups {} and {}. Keep it in one.", parameter.name, *parameter.group, group));
      }
      if (!parameter.tensor.is_floating_point()) {
        throw InputError(
            fmt::format("{} is not of a floating-point type. Leave it out of group {}.", parameter.name, group));
      }
      parameter.group = group;
    }
  }
}

/// Two tensors over the same memory would each get a home of their own, and drift apart.
void refuse_aliases(const std::vector<Incoming>& parameters) {
  std::unordered_map<const void*, const Incoming*> starts;
  for (const Incoming& parameter : parameters) {
    const at::Tensor& tensor = parameter.tensor;
    if (tensor.numel() == 0 || is_away(tensor)) {
      continue;
    }
    const auto [first, added] = starts.try_emplace(tensor.const_data_ptr(), &parameter);
    if (!added && (parameter.group || first->second->group)) {
      throw InputError(
          fmt::format("{} and {} are different tensors over the same memory. To tie them, register one "
                      "tensor under both names.",
                      first->second->name, parameter.name));
    }
  }
}

} // namespace

ModelInventory take_inventory(const std::vector<TrainedModel>& models, const std::vector<ParameterGroup>& groups,
                              at::ScalarType default_dtype) {
  ModelInventory result;
  Index parameter_index;
  Index buffer_index;
  for (std::size_t model = 0; model < models.size(); ++model) {
    const auto& [module, options] = models[model];
    if (options.alone && (!groups.empty() || options.store_as_fp8)) {
      throw InputError("ModelOptions::alone is for Engine::manage, without store_as_fp8. Leave one of them out.");
    }
    result.alone = options.alone;
    const at::ScalarType dtype = options.dtype.value_or(default_dtype);
    const std::vector<NamedTensor> parameters = parameters_of(module);
    const bool only_paged =
        groups.empty() && !options.store_as_fp8 &&
        std::ranges::all_of(parameters, [&](const NamedTensor& each) { return each.tensor.scalar_type() == dtype; });
    if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf && !only_paged) {
      throw InputError(fmt::format("a model cannot compute in {}. Choose Float, BFloat16 or Half.", toString(dtype)));
    }
    const std::size_t first = result.parameters.size();
    enlist(parameters, options, dtype, result.parameters, parameter_index);
    enlist(buffers_of(module), options, dtype, result.buffers, buffer_index);
    for (std::size_t index = first; index < result.parameters.size(); ++index) {
      require_values(result.parameters[index], options);
      result.parameters[index].store_as_fp8 = options.store_as_fp8;
      result.parameters[index].guard_addresses = options.guard_addresses;
      result.parameters[index].model = model;
    }
  }
  assign_groups(groups, result.parameters, parameter_index);
  refuse_aliases(result.parameters);
  return result;
}

} // namespace dt::runtime
