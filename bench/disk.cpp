// The rates of the disk tier and of frozen weights in their file, beside the disk's own sequential rate.
// Prints each round's bytes a second as a line of JSON, for `bench/run disk`.

#include <dt/engine.h>
#include <dt/errors.h>
#include <dt/run.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <torch/nn/module.h>
#include <torch/utils.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kMatrix = std::int64_t{2048} * 2048;
constexpr std::int64_t kRequest = std::int64_t{16} << 20;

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

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// A file without a name, which is read or written from end to end by direct I/O.
class Sequential {
 public:
  Sequential(const fs::path& folder, std::int64_t bytes)
      : file_(open(folder.c_str(), O_TMPFILE | O_RDWR | O_DIRECT, S_IRUSR | S_IWUSR)),
        requests_(std::max<std::int64_t>(bytes / kRequest, 1)) {
    TORCH_CHECK(file_ >= 0, folder.string(), " is no folder on a file system with direct I/O");
    // A request of scattered small pages is cut into pieces, which would understate the disk.
    madvise(buffer_.get(), kRequest, MADV_HUGEPAGE);
    std::fill_n(buffer_.get(), kRequest, 1);
  }
  ~Sequential() { close(file_); }
  Sequential(const Sequential&) = delete;
  Sequential& operator=(const Sequential&) = delete;

  /// `call` is pread or pwrite.
  [[nodiscard]] double rate(auto call) const {
    const double seconds = seconds_of([&] {
      for (std::int64_t index = 0; index < requests_; ++index) {
        TORCH_CHECK(call(file_, buffer_.get(), kRequest, index * kRequest) == kRequest, "the disk failed");
      }
    });
    return static_cast<double>(requests_ * kRequest) / seconds;
  }

 private:
  int file_;
  std::int64_t requests_;
  std::unique_ptr<char, void (*)(void*)> buffer_{static_cast<char*>(std::aligned_alloc(kRequest, kRequest)), std::free};
};

/// The model's values, in a file that is gone once they are dropped.
dt::Weights in_a_file(const Matrices& model, const fs::path& folder) {
  const fs::path path = folder / fmt::format("bench-{}.safetensors", getpid());
  dt::Weights weights;
  for (const auto& item : model.named_parameters()) {
    weights.set(item.key(), dt::StoredTensor::of(item.value()));
  }
  weights.save(path);
  weights = dt::Weights::open(path);
  fs::remove(path);
  return weights;
}

dt::Config on_disk(const fs::path& folder) {
  return {.offload_optimizer_device = dt::Offload::Nvme,
          .mixed_precision = dt::Precision::Bf16,
          .device = dt::DeviceKind::Cpu,
          .nvme_path = folder,
          .frozen_host_memory = 0};
}

/// For a profiler, which then sees nothing else.
void read_frozen(const fs::path& folder, std::int64_t count, int rounds) {
  Matrices frozen(count);
  dt::Engine engine(on_disk(folder));
  engine.manage(frozen, {.weights = in_a_file(frozen, folder)});
  for (int round = 0; round < rounds; ++round) {
    engine.trim();
    fmt::print("{{\"seconds\": {}}}\n", seconds_of([&] { static_cast<void>(frozen.loss()); }));
    std::fflush(stdout);
  }
}

void measure(const fs::path& folder, std::int64_t count, int rounds) {
  const std::int64_t state = count * kMatrix * 10; // Two fp32 moments and the masters' rest.
  const Sequential disk(folder, state);
  Matrices trained(count);
  Matrices frozen(count);
  dt::Engine engine(on_disk(folder));
  engine.manage(frozen, {.weights = in_a_file(frozen, folder)});
  dt::Optimizer optimizer = engine.prepare(trained, {});
  const dt::Weights weights = engine.weights(trained);
  for (int round = 0; round <= rounds; ++round) {
    const double write = disk.rate(pwrite);
    const double read = disk.rate(pread);
    engine.backward(trained.loss());
    const double update = seconds_of([&] {
      optimizer.step();
      weights.at(weights.names().back()).read(); // It is updated last, and read once it has been written.
    });
    engine.trim();
    const double pass = seconds_of([&] { static_cast<void>(frozen.loss()); });
    if (round > 0) { // The first gives the files their blocks, and teaches the pager the order.
      fmt::print(R"({{"sequential read": {}, "sequential write": {}, "update on the disk": {}, )"
                 R"("frozen weights from their file": {}}})"
                 "\n",
                 read, write, 2 * static_cast<double>(state) / update, static_cast<double>(2 * count * kMatrix) / pass);
    }
  }
}

} // namespace

int main(int argc, char** argv) {
  return dt::run([&] {
    const bool frozen = argc == 5 && std::string(argv[4]) == "--frozen";
    if (argc != 4 && !frozen) {
      throw dt::InputError("usage: bench_disk FOLDER MILLIONS_OF_PARAMETERS ROUNDS [--frozen]");
    }
    const auto count = std::max<std::int64_t>(std::stoll(argv[2]) * 1'000'000 / kMatrix, 1);
    (frozen ? read_frozen : measure)(argv[1], count, std::stoi(argv[3]));
  });
}
