#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dt::examples {

struct LossPoint {
  double step = 0;
  double loss = 0;
};

/// Holds the finite losses of a run, in the order of their steps.
struct LossCurves {
  std::vector<LossPoint> training;
  std::vector<LossPoint> held_out;
};

/// Reads a metrics.jsonl, and leaves out any line that is cut short.
[[nodiscard]] LossCurves read_loss_curves(const std::filesystem::path& metrics);

/// Gives an SVG image with a panel for each curve that has points. Its size does not grow with the number of steps.
[[nodiscard]] std::string plot_losses(const LossCurves& curves);

} // namespace dt::examples
