#pragma once

#include "simulator/cost.h"
#include "simulator/shape_rules.h"
#include "simulator/workspace.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace dt::sim {

/// Runs one operator on the device: checks its arguments as CUDA would, has the CPU's kernel compute on the same bytes,
/// and tells the machine what it touched and how long it took.
class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const;

 private:
  enum class HostWait : std::uint8_t { Never, Always, ForMasks };
  struct Operands;

  [[nodiscard]] Operands inspect(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) const;
  /// False if shapes-only mode is to skip the arithmetic.
  [[nodiscard]] bool computes(const Operands& operands) const;
  void infer_shapes(const c10::OperatorHandle& op, torch::jit::Stack& stack) const;
  void launch(const char* name, c10::ArrayRef<c10::IValue> arguments, const Operands& operands) const;

  FlopRule flops_;
  ShapeRule shapes_;
  WorkspaceRule workspace_;
  /// Which argument that is, if it draws random numbers.
  std::optional<int> generator_;
  /// It changes or reads only shapes and storages, so it launches nothing and accepts paged-out tensors.
  bool metadata_only_;
  bool fused_optimizer_;
  /// It is aten::mm or aten::addmm.
  bool multiplies_;
  /// Given only single numbers, it returns no more.
  bool keeps_numbers_single_;
  /// It reads only as much of its first argument as it returns.
  bool gathers_;
  /// It works in place, and so also reads what it writes.
  bool updates_;
  HostWait host_wait_ = HostWait::Never;
};

} // namespace dt::sim
