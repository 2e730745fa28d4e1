#pragma once

#include "simulator/access_log.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <functional>

namespace dt::sim {

/// Throws if the tensor is paged out, or is not aligned to its own elements. It must have an element.
[[nodiscard]] Region region_of(const at::Tensor& tensor, const char* operation);

[[nodiscard]] inline bool holds_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

[[nodiscard]] inline bool is_list_of_tensors(const c10::IValue& value) {
  return value.isList() && (value.isTensorList() || value.isOptionalTensorList());
}

template <class Visitor>
void for_each_tensor(const c10::IValue& value, Visitor visit) {
  if (holds_tensor(value)) {
    visit(value.toTensor());
  } else if (is_list_of_tensors(value)) {
    for (const c10::IValue& item : value.toListRef()) {
      if (holds_tensor(item)) {
        visit(item.toTensor());
      }
    }
  }
}

template <class Function>
c10::IValue map_tensors(const c10::IValue& value, Function function) {
  if (holds_tensor(value)) {
    return function(value.toTensor());
  }
  if (!is_list_of_tensors(value)) {
    return value;
  }
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    list.push_back(holds_tensor(item) ? c10::IValue(function(item.toTensor())) : item);
  }
  return list;
}

/// Throws as CUDA would for a `tensor` of an argument that is not on `device`. CUDA takes indices from the host, and
/// for most operators a single number, which it passes by value.
void check_host_operand(const c10::FunctionSchema& schema, std::size_t index, const c10::IValue& argument,
                        const at::Tensor& tensor, c10::Device device, bool takes_numbers);

/// For the length of one call, gives each device tensor a twin of the same layout that LibTorch's own kernels accept:
/// on the CPU over the same bytes, or on the meta device over none.
class Twins {
 public:
  /// Returns memory of the device with what a kernel has put into a storage of its own.
  using Adopt = std::function<c10::DataPtr(const c10::Storage& twin)>;

  Twins(c10::Device device, c10::DeviceType type, Adopt adopt)
      : device_(device), type_(type), adopt_(std::move(adopt)) {}

  [[nodiscard]] torch::jit::Stack twins_of(c10::ArrayRef<c10::IValue> arguments);
  [[nodiscard]] at::Tensor twin_of(const at::Tensor& tensor);
  [[nodiscard]] c10::Storage twin_of(const c10::Storage& storage);

  /// The device tensor for a kernel's result. An argument takes on whatever the kernel did to its twin's shape and
  /// storage.
  at::Tensor original_of(const at::Tensor& twin);

 private:
  template <class T>
  struct Pair {
    T original;
    T twin;
  };

  c10::Storage original_of(const c10::Storage& twin);

  c10::Device device_;
  c10::DeviceType type_;
  Adopt adopt_;
  c10::SmallVector<Pair<c10::Storage>, 6> storages_;
  c10::SmallVector<Pair<at::Tensor>, 6> tensors_;
};

} // namespace dt::sim
