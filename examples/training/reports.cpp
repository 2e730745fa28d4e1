#include "examples/training/reports.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <future>

#include "base/files.h"
#include "base/text.h"
#include "dt/run.h"
#include "examples/training/loss_plot.h"

namespace dt::examples {
namespace {

constexpr int kUploadFailed = 4;

void append_metrics(const std::filesystem::path& path, const StepMetrics& metrics) {
  const auto number = [](double value) { return std::isfinite(value) ? fmt::to_string(value) : "null"; };
  const std::string line = fmt::format(
      R"({{"step": {}, "loss": {}, "lr": {}, "grad_norm": {}, "seconds": {:.6f}, "peak_device_bytes": {}{}}})",
      metrics.step, number(metrics.loss), metrics.lr, number(metrics.grad_norm), metrics.seconds,
      metrics.peak_device_bytes ? std::to_string(*metrics.peak_device_bytes) : "null",
      metrics.validation_loss ? R"(, "validation_loss": )" + number(*metrics.validation_loss) : "");
  if (std::ofstream file(path, std::ios::app); !(file << line << '\n' << std::flush)) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path.string());
  }
}

/// Gives the device's peak over the step; on the CPU, this process's peak so far.
std::string describe_memory(const StepMetrics& metrics) {
  if (metrics.peak_device_bytes) {
    return "device " + format_bytes(*metrics.peak_device_bytes);
  }
  // getrusage() would start from the peak of the process that started this one.
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  std::int64_t kibibytes = 0;
  status >> kibibytes;
  return "memory " + format_bytes(kibibytes * 1024);
}

} // namespace

Reports::Reports(Engine& engine, const TrainingOptions& options, OutputFolder& folder, Console& console,
                 std::int64_t steps_done)
    : engine_(engine), console_(console), metrics_(folder.metrics()) {
  if (engine.rank() == 0) {
    if (options.services.wandb && steps_done == 0) {
      folder.make_way(folder.path() / options.services.logging_dir, {"wandb_run.json"});
    }
    services_.emplace(options.services, folder.path(), steps_done,
                      [this](const std::string& line) { console_.say(line); });
  }
}

void Reports::step(const StepMetrics& metrics, Progress& progress) {
  fail_together(engine_, engine_.rank() == 0 ? failure_of([&] { append_metrics(metrics_, metrics); }) : nullptr);
  if (services_) {
    std::map<std::string, double> scalars = {
        {"loss", metrics.loss}, {"lr", metrics.lr}, {"grad_norm", metrics.grad_norm}};
    if (metrics.validation_loss) {
      scalars["validation_loss"] = *metrics.validation_loss;
    }
    services_->log(metrics.step, scalars);
  }
  stepped_ = true;
  if (metrics.validation_loss) {
    held_out_ = fmt::format("held-out {:.4f}  ", *metrics.validation_loss);
  }
  progress.update(metrics.step, fmt::format("loss {:.4f}  {}{}", metrics.loss, held_out_, describe_memory(metrics)));
}

void Reports::images(std::int64_t step, const std::filesystem::path& sheet) {
  if (services_) {
    services_->log_images(step, sheet.parent_path());
  }
}

// A run that only exports a checkpoint leaves the folder's plot alone.
void Reports::plot() {
  if (engine_.rank() != 0 || !stepped_) {
    return;
  }
  try {
    write_file(metrics_.parent_path() / kLossPlot, plot_losses(read_loss_curves(metrics_)));
  } catch (const std::system_error& error) {
    console_.say(fmt::format("note: the losses could not be plotted: {}", error.what()));
  }
}

void Reports::name_lowest_held_out_loss() {
  if (engine_.rank() != 0 || held_out_.empty()) {
    return;
  }
  if (const std::vector<LossPoint> curve = read_loss_curves(metrics_).held_out; !curve.empty()) {
    const LossPoint lowest = std::ranges::min(curve, {}, &LossPoint::loss);
    console_.say(fmt::format("The held-out loss ended at {:.5g}, and was lowest after step {:.0f}, at {:.5g}.",
                             curve.back().loss, lowest.step, lowest.loss));
  }
}

// An upload may take longer than a rank waits for another, so rank 0 keeps answering meanwhile.
void Reports::finish(const std::vector<std::string>& result) {
  using namespace std::chrono_literals;
  std::future<bool> finishing = std::async(std::launch::async, [&] { return !services_ || services_->finish(result); });
  while (anywhere(engine_, finishing.wait_for(1s) != std::future_status::ready)) {
  }
  if (anywhere(engine_, !finishing.get())) {
    throw Failure(kUploadFailed, "--push_to_hub failed. The result is safe in --output_dir.");
  }
}

void Reports::skip_upload(const std::vector<std::string>& result) {
  if (services_) {
    services_->skip_upload(result);
  }
}

std::string describe_engine(const Engine& engine) {
  const Config& config = engine.config();
  const auto place = [](Offload offload) {
    if (offload == Offload::Nvme) {
      return "offloaded to disk";
    }
    return offload == Offload::Cpu ? "offloaded to the host" : "not offloaded";
  };
  const char* device = "the simulated device";
  if (config.device != DeviceKind::Sim) {
    device = engine.device().is_cuda() ? "CUDA" : "the CPU";
  }
  const char* precision = "fp32";
  if (config.mixed_precision != Precision::Fp32) {
    precision = config.mixed_precision == Precision::Bf16 ? "bf16" : "fp16";
  }
  return fmt::format("Running {} rank{} on {} in {}: ZeRO stage {}, optimizer {}, parameters {}.", engine.world_size(),
                     engine.world_size() == 1 ? "" : "s", device, precision, config.zero_stage.value_or(0),
                     place(config.offload_optimizer_device), place(config.offload_param_device));
}

} // namespace dt::examples
