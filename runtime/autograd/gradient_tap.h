#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

namespace dt::runtime {

/// Takes a parameter's gradient out of `.grad` as soon as autograd has it, for as long as the tap lives.
class GradientTap {
 public:
  /// Gets an undefined tensor where backward reached the parameter with no gradient.
  using Sink = std::function<void(at::Tensor gradient)>;

  /// Gradients are handed over on the stream that is current now.
  GradientTap(const at::Tensor& parameter, Sink sink);
  ~GradientTap();
  GradientTap(const GradientTap&) = delete;
  GradientTap& operator=(const GradientTap&) = delete;

  /// The parameter's key in gradient_schedule().
  [[nodiscard]] const void* key() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// For each leaf that backward from `roots` will reach, the number of the last node that it waits for. Autograd runs
/// higher numbers first.
[[nodiscard]] std::unordered_map<const void*, std::uint64_t> gradient_schedule(const std::vector<at::Tensor>& roots);

} // namespace dt::runtime
