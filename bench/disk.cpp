// The rates of the disk tier and of frozen weights in their file, beside the disk's own sequential rate.
//
//   bench_disk FOLDER [MILLIONS_OF_PARAMETERS]

#include <dt/engine.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <torch/nn/module.h>
#include <torch/utils.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <string>

namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kMatrix = std::int64_t{2048} * 2048;
constexpr std::int64_t kRequest = std::int64_t{16} << 20;
constexpr int kRounds = 3;

/// Its loss needs every weight and next to no arithmetic.
struct Matrices : torch::nn::Module {
  explicit Matrices(std::int64_t count) {
    for (std::int64_t index = 0; index < count; ++index) {
      register_parameter(std::to_string(index), at::full({kMatrix}, 0.5, at::kBFloat16));
    }
  }

  [[nodiscard]] at::Tensor loss() const {
    at::Tensor sum = at::zeros({}, at::kFloat);
    for (const at::Tensor& matrix : parameters()) {
      sum = sum + matrix[0];
    }
    return sum;
  }
};

double best_seconds(const std::function<void()>& work, const std::function<void()>& before = [] {}) {
  double best = std::numeric_limits<double>::max();
  for (int round = 0; round < kRounds; ++round) {
    before();
    const auto start = std::chrono::steady_clock::now();
    work();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

struct Rates {
  double read = 0;
  double write = 0;
};

Rates sequential(const fs::path& folder, std::int64_t bytes) {
  const int file = open(folder.c_str(), O_TMPFILE | O_RDWR | O_DIRECT, S_IRUSR | S_IWUSR);
  TORCH_CHECK(file >= 0, folder.string(), " is no folder on a file system with direct I/O");
  const std::unique_ptr<char, void (*)(void*)> buffer(static_cast<char*>(std::aligned_alloc(4096, kRequest)),
                                                      std::free);
  std::fill_n(buffer.get(), kRequest, 1);
  const std::int64_t requests = std::max<std::int64_t>(bytes / kRequest, 1);
  const auto rate = [&](auto call) {
    return static_cast<double>(requests * kRequest) / best_seconds([&] {
             for (std::int64_t index = 0; index < requests; ++index) {
               TORCH_CHECK(call(file, buffer.get(), kRequest, index * kRequest) == kRequest, "the disk failed");
             }
           });
  };
  Rates rates;
  rates.write = rate(pwrite);
  rates.read = rate(pread);
  close(file);
  return rates;
}

double update_seconds(const dt::Config& config, std::int64_t count) {
  dt::Engine engine(config);
  Matrices model(count);
  dt::Optimizer optimizer = engine.prepare(model, {});
  const dt::Weights weights = engine.weights(model);
  return best_seconds(
      [&] {
        optimizer.step();
        weights.at(weights.names().back()).read(); // It is updated last, and read once it has been written.
      },
      [&] { engine.backward(model.loss()); });
}

double pass_seconds(dt::Config config, std::int64_t count) {
  const fs::path path = fs::path(config.nvme_path) / fmt::format("bench-{}.safetensors", getpid());
  Matrices model(count);
  dt::Weights weights;
  for (const auto& item : model.named_parameters()) {
    weights.set(item.key(), dt::StoredTensor::of(item.value()));
  }
  weights.save(path);
  weights = dt::Weights::open(path);
  fs::remove(path);
  config.frozen_host_memory = 0;
  dt::Engine engine(config);
  engine.manage(model, {.weights = weights});
  return best_seconds([&] { static_cast<void>(model.loss()); }, [&] { engine.trim(); });
}

} // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    fmt::print(stderr, "usage: bench_disk FOLDER [MILLIONS_OF_PARAMETERS]\n");
    return 2;
  }
  const std::int64_t count = std::max<std::int64_t>((argc > 2 ? std::stoll(argv[2]) : 200) * 1'000'000 / kMatrix, 1);
  const auto parameters = static_cast<double>(count * kMatrix);
  const Rates disk = sequential(argv[1], count * kMatrix * 10);
  fmt::print("sequential direct I/O       reads {:.2f} GB/s, writes {:.2f} GB/s\n", disk.read / 1e9, disk.write / 1e9);

  dt::Config config{.mixed_precision = dt::Precision::Bf16,
                    .device = dt::DeviceKind::Cpu,
                    .bucket_size = 2 * kMatrix * 4,
                    .nvme_path = argv[1]};
  fmt::print("update in host memory       {:.2f} s\n", update_seconds(config, count));
  config.offload_optimizer_device = dt::Offload::Nvme;
  const double update = update_seconds(config, count);
  const double state = parameters * 10; // Two fp32 moments and the masters' rest, read and written.
  fmt::print("update on the disk          {:.2f} s, {:.2f} GB/s; reading and then writing it would take {:.2f} s\n",
             update, 2 * state / update / 1e9, (state / disk.read) + (state / disk.write));
  const double pass = pass_seconds(config, count);
  fmt::print("frozen weights from a file  {:.2f} s a pass, {:.2f} GB/s\n", pass, parameters * 2 / pass / 1e9);
}
