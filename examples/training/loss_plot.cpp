#include "examples/training/loss_plot.h"

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <span>

namespace dt::examples {
namespace {

constexpr int kPlotWidth = 900;
constexpr int kPanelHeight = 320;
// These margins lie around a panel's frame, and hold its title and its numbers.
constexpr int kLeftMargin = 80;
constexpr int kRightMargin = 30;
constexpr int kTopMargin = 40;
constexpr int kBottomMargin = 45;
constexpr int kFrameWidth = kPlotWidth - kLeftMargin - kRightMargin;
constexpr int kFrameHeight = kPanelHeight - kTopMargin - kBottomMargin;

constexpr std::size_t kMostPoints = 800;
// A step's loss depends far more on its timesteps than on the weights, so the trend shows only in means of many.
constexpr std::size_t kTrendPoints = 25;

/// Gives the means of runs of neighbouring points, at most `count` of them.
std::vector<LossPoint> means_of(const std::vector<LossPoint>& points, std::size_t count) {
  std::vector<LossPoint> means(std::min(count, points.size()));
  for (std::size_t run = 0; run < means.size(); ++run) {
    const std::size_t first = run * points.size() / means.size();
    const std::size_t size = ((run + 1) * points.size() / means.size()) - first;
    for (const LossPoint& point : std::span(points).subspan(first, size)) {
      means[run].step += point.step / static_cast<double>(size);
      means[run].loss += point.loss / static_cast<double>(size);
    }
  }
  return means;
}

/// An axis runs between two multiples of a round number, which is the distance of its ticks.
struct PlotAxis {
  PlotAxis(double least, double most, double finest) {
    constexpr double kTicks = 6;
    const double wanted = std::max((most - least) / kTicks, finest);
    const double decade = std::pow(10, std::floor(std::log10(wanted)));
    const double digits = wanted / decade;
    tick = decade * (digits <= 1 ? 1 : digits <= 2 ? 2 : digits <= 5 ? 5 : 10);
    start = std::floor(least / tick) * tick;
    ticks = std::max(static_cast<int>(std::ceil((most - start) / tick)), 1);
  }

  [[nodiscard]] double at(int number) const { return start + (number * tick); }
  [[nodiscard]] double share_of(double value) const { return (value - start) / (ticks * tick); }

  double start = 0;
  double tick = 0;
  int ticks = 0;
};

class PlotPanel {
 public:
  /// The axes take in all of `points`, and the steps up to `last_step`.
  PlotPanel(const std::vector<LossPoint>& points, double last_step)
      : steps_(0, last_step, 1), losses_(loss_axis(points)) {}

  [[nodiscard]] std::string frame(const std::string& title) const {
    std::string svg = fmt::format(R"(<text y="-14" font-size="15">{}</text>)", title);
    for (int number = 0; number <= steps_.ticks; ++number) {
      svg += fmt::format(R"(<path d="M{0:.1f} 0v{1}" stroke="#ddd"/>)"
                         R"(<text x="{0:.1f}" y="{2}" text-anchor="middle">{3:.0f}</text>)",
                         x_of(steps_.at(number)), kFrameHeight, kFrameHeight + 18, steps_.at(number));
    }
    for (int number = 0; number <= losses_.ticks; ++number) {
      svg += fmt::format(R"(<path d="M0 {0:.1f}h{1}" stroke="#ddd"/>)"
                         R"(<text x="-8" y="{0:.1f}" dy="4" text-anchor="end">{2:.6g}</text>)",
                         y_of(losses_.at(number)), kFrameWidth, losses_.at(number));
    }
    return svg +
           fmt::format(R"(<text x="{}" y="{}" text-anchor="middle">step</text>)", kFrameWidth / 2, kFrameHeight + 36);
  }

  [[nodiscard]] std::string line(const std::vector<LossPoint>& points, std::string_view colour, int width) const {
    std::string corners;
    for (const auto& [step, loss] : points) {
      corners += fmt::format("{:.1f},{:.1f} ", x_of(step), y_of(loss));
    }
    return fmt::format(R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="{}"/>)", corners, colour, width);
  }

  [[nodiscard]] std::string dot(const LossPoint& point, std::string_view colour) const {
    return fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="4" fill="{}"/>)", x_of(point.step), y_of(point.loss),
                       colour);
  }

 private:
  static PlotAxis loss_axis(const std::vector<LossPoint>& points) {
    const auto [least, most] = std::ranges::minmax(points, {}, &LossPoint::loss);
    return {least.loss, most.loss, std::max(std::abs(most.loss) * 1e-5, 1e-12)};
  }

  [[nodiscard]] double x_of(double step) const { return steps_.share_of(step) * kFrameWidth; }
  [[nodiscard]] double y_of(double loss) const { return (1 - losses_.share_of(loss)) * kFrameHeight; }

  PlotAxis steps_;
  PlotAxis losses_;
};

} // namespace

LossCurves read_loss_curves(const std::filesystem::path& metrics) {
  LossCurves curves;
  std::ifstream file(metrics);
  for (std::string line; std::getline(file, line);) {
    auto row = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
    for (const auto& [key, curve] : {std::pair{"loss", &curves.training}, {"validation_loss", &curves.held_out}}) {
      if (row.is_object() && row["step"].is_number() && row[key].is_number()) {
        curve->push_back({row["step"].get<double>(), row[key].get<double>()});
      }
    }
  }
  return curves;
}

std::string plot_losses(const LossCurves& curves) {
  constexpr const char* kBlue = "#1f5fa8";
  constexpr const char* kOrange = "#c4570a";
  double last_step = 1;
  for (const std::vector<LossPoint>* curve : {&curves.training, &curves.held_out}) {
    last_step = curve->empty() ? last_step : std::max(last_step, curve->back().step);
  }
  std::vector<std::string> panels;
  if (!curves.training.empty()) {
    const std::vector<LossPoint> points = means_of(curves.training, kMostPoints);
    const std::vector<LossPoint> trend = means_of(curves.training, kTrendPoints);
    const PlotPanel panel(points, last_step);
    panels.push_back(panel.frame("Training loss, and its trend") + panel.line(points, "#b5cdea", 1) +
                     panel.line(trend, kBlue, 2) + panel.dot(trend.back(), kBlue));
  }
  if (!curves.held_out.empty()) {
    const LossPoint lowest = std::ranges::min(curves.held_out, {}, &LossPoint::loss);
    const PlotPanel panel(curves.held_out, last_step);
    panels.push_back(panel.frame(fmt::format("Held-out loss, lowest after step {:.0f}", lowest.step)) +
                     panel.line(means_of(curves.held_out, kMostPoints), kOrange, 2) + panel.dot(lowest, kOrange));
  }
  std::string svg = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}" font-family="sans-serif" font-size="12">)"
      R"(<rect width="100%" height="100%" fill="white"/>)",
      kPlotWidth, panels.size() * kPanelHeight);
  for (std::size_t i = 0; i < panels.size(); ++i) {
    svg += fmt::format("\n<g transform=\"translate({} {})\">{}</g>", kLeftMargin, (i * kPanelHeight) + kTopMargin,
                       panels[i]);
  }
  return svg + "\n</svg>\n";
}

} // namespace dt::examples
