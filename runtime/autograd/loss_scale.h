#pragma once

namespace dt::runtime {

/// The factor that keeps fp16 gradients from flushing to zero, with torch.amp.GradScaler's defaults. For other types
/// it stays 1.
class LossScale {
 public:
  explicit LossScale(bool dynamic) : dynamic_(dynamic), value_(dynamic ? 65536 : 1) {}

  [[nodiscard]] bool dynamic() const { return dynamic_; }
  [[nodiscard]] double value() const { return value_; }
  [[nodiscard]] int finite_in_a_row() const { return finite_in_a_row_; }
  void restore(double value, int finite_in_a_row) {
    value_ = value;
    finite_in_a_row_ = finite_in_a_row;
  }

  /// Learns from a step whose gradient carried the scale `used`. Throws NonFiniteGradient once skipping no longer
  /// helps; each optimizer keeps its own count of those, which a healthy one beside it must not reset.
  void observe(bool finite, double used, int& hopeless_in_a_row);

 private:
  bool dynamic_;
  double value_;
  int finite_in_a_row_ = 0;
};

} // namespace dt::runtime
