#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/MT19937RNGEngine.h>

namespace dt::sim {

/// Lends one operator a CPU generator in place of a CUDA one, so that both devices draw the same numbers from one seed.
///
/// A CUDA generator's state is a seed and an offset. Here the offset counts what the CPU's generator has drawn since
/// that seed, so a state that is saved and restored, also in another process, gives the same numbers again.
class CudaDraws {
 public:
  explicit CudaDraws(at::Generator cuda);

  [[nodiscard]] const at::Generator& host() const { return host_; }
  /// Moves the CUDA generator past what has been drawn.
  void finish();

 private:
  at::Generator cuda_;
  at::Generator host_;
  at::mt19937 start_;
};

} // namespace dt::sim
