#include "examples/training/metrics.h"

#include <fmt/format.h>

#include <cerrno>
#include <cmath>
#include <system_error>
#include <utility>

#include "dt/errors.h"

namespace dt::examples {
namespace {

std::string json_number(double value) {
  return std::isfinite(value) ? fmt::format("{}", value) : "null";
}

} // namespace

MetricsFile::MetricsFile(std::filesystem::path path) : path_(std::move(path)), file_(path_, std::ios::app) {
  if (!file_) {
    throw InputError(fmt::format("cannot write {}: {}. Choose another --output_dir.", path_.string(),
                                 std::generic_category().message(errno)));
  }
}

void MetricsFile::append(const StepMetrics& metrics) {
  file_ << fmt::format(
               R"({{"step": {}, "loss": {}, "lr": {}, "grad_norm": {}, "seconds": {:.6f}, "peak_device_bytes": {}}})",
               metrics.step, json_number(metrics.loss), metrics.lr, json_number(metrics.grad_norm), metrics.seconds,
               metrics.peak_device_bytes ? std::to_string(*metrics.peak_device_bytes) : "null")
        << '\n';
  if (!file_.flush()) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
  }
}

} // namespace dt::examples
