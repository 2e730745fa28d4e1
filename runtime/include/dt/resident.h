#pragma once

#include <ATen/core/Tensor.h>

namespace dt {

/// Whether the tensor is a managed parameter or a view of one, so that its `data_ptr()` needs a ResidentGuard.
[[nodiscard]] bool is_paged(const at::Tensor& tensor);

/// Keeps a managed parameter on the device for one scope, for code that reads its `data_ptr()` outside LibTorch's
/// operators, on the current stream. Operators need no guard, and only their writes are kept.
///
/// Guards may nest, and do nothing for other tensors. None may be alive during Optimizer::step.
class ResidentGuard {
 public:
  [[nodiscard]] explicit ResidentGuard(at::Tensor tensor);
  /// Never communicates, so unwinding on one rank cannot wait on its peers.
  ~ResidentGuard();
  ResidentGuard(const ResidentGuard&) = delete;
  ResidentGuard& operator=(const ResidentGuard&) = delete;

 private:
  at::Tensor tensor_;
};

} // namespace dt
