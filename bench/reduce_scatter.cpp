// dt's reduce-scatter of fp32 values beside MPI_Reduce_scatter_block. The contenders take turns.
//
//   mpirun -np 2 bench_reduce_scatter [--json] [MEBIBYTES [ROUNDS]]

#include <ATen/ops/empty.h>
#include <ATen/ops/randint.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <mpi.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/communicator.h"
#include "comm/mpi_communicator.h"

namespace {

constexpr double kGoal = 4;
constexpr int kWarmRounds = 2;

struct Options {
  bool json = false;
  int mebibytes = 64;
  int rounds = 15;
};

std::optional<Options> parse(std::vector<std::string_view> words) {
  Options options{.json = std::erase(words, "--json") > 0};
  std::vector<int*> numbers{&options.rounds, &options.mebibytes};
  for (const std::string_view word : words) {
    if (numbers.empty() || std::from_chars(word.begin(), word.end(), *numbers.back()).ptr != word.end() ||
        *numbers.back() < 1 || *numbers.back() > 4096) {
      return std::nullopt;
    }
    numbers.pop_back();
  }
  return options;
}

struct Contender {
  std::string name;
  /// Sums the buffer, and returns this rank's slice of the sum.
  std::function<at::Tensor()> run;
  std::vector<double> seconds;

  [[nodiscard]] double median() const {
    std::vector<double> sorted = seconds;
    std::ranges::sort(sorted);
    return sorted[sorted.size() / 2];
  }
};

void report(const Options& options, const std::vector<Contender>& contenders, const std::string& transport, int ranks,
            std::size_t bytes) {
  if (options.json) {
    std::vector<std::string> entries;
    entries.reserve(contenders.size());
    for (const Contender& contender : contenders) {
      entries.push_back(fmt::format(R"("{}": [{}])", contender.name, fmt::join(contender.seconds, ", ")));
    }
    fmt::print(R"({{"bytes": {}, "ranks": {}, "transport": "{}", "seconds": {{{}}}}})"
               "\n",
               bytes, ranks, transport, fmt::join(entries, ", "));
    return;
  }
  fmt::print("{} MiB on each of {} ranks; dt's transport is {}\n", options.mebibytes, ranks, transport);
  for (const Contender& contender : contenders) {
    const auto [least, most] = std::ranges::minmax(contender.seconds);
    fmt::print("{:<12} {:7.2f} ms ({:.2f} to {:.2f}), {:.2f} GB/s\n", contender.name, contender.median() * 1e3,
               least * 1e3, most * 1e3, static_cast<double>(bytes) / contender.median() / 1e9);
  }
  fmt::print("dt is {:.2f} times as fast as MPI, by medians. The goal is {}.\n",
             contenders.back().median() / contenders.front().median(), kGoal);
}

void compare(const Options& options) {
  dt::comm::World world;
  const auto chosen = dt::comm::connect(world, at::kCPU);
  const auto fallback = dt::comm::connect_mpi(world, at::kCPU);
  const std::int64_t slice = (std::int64_t{options.mebibytes} << 20) / 4 / world.size();
  // Whole numbers, whose sum is the same in any order.
  const at::Tensor values = at::randint(-1000, 1000, {slice * world.size()}, at::kFloat).add_(world.rank());
  const at::Tensor buffer = values.clone();
  const at::Tensor own = buffer.narrow(0, world.rank() * slice, slice);
  const at::Tensor result = own.clone();
  const at::Tensor scratch = at::empty({fallback->scratch_bytes(buffer.numel(), at::kFloat)}, at::kByte);

  const auto through = [&](dt::comm::Communicator& communicator) {
    return [&] {
      communicator.reduce_scatter(buffer, scratch, 1);
      return at::Tensor(own);
    };
  };
  const auto by_mpi = [&] {
    MPI_Reduce_scatter_block(buffer.data_ptr(), result.data_ptr(), static_cast<int>(slice), MPI_FLOAT, MPI_SUM,
                             MPI_COMM_WORLD);
    return at::Tensor(result);
  };
  std::vector<Contender> contenders{
      {"dt", through(*chosen)}, {"dt over MPI", through(*fallback)}, {"Open MPI", by_mpi}};
  const at::Tensor expected = by_mpi().clone();
  for (int round = 0; round < kWarmRounds + options.rounds; ++round) {
    for (Contender& contender : contenders) {
      buffer.copy_(values);
      MPI_Barrier(MPI_COMM_WORLD);
      const auto start = std::chrono::steady_clock::now();
      const at::Tensor sum = contender.run();
      double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      world.all_reduce({&seconds, 1}, dt::comm::Combine::Max);
      TORCH_CHECK(sum.equal(expected), contender.name, " gave another sum");
      if (round >= kWarmRounds) {
        contender.seconds.push_back(seconds);
      }
    }
  }
  if (world.rank() == 0) {
    report(options, contenders, chosen->description(), world.size(), buffer.nbytes());
  }
}

} // namespace

int main(int argc, char** argv) {
  int level = 0;
  int ranks = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const std::optional<Options> options = parse({argv + 1, argv + argc});
  const bool usable = options && ranks > 1;
  if (usable) {
    compare(*options);
  } else {
    fmt::print(stderr, "usage: mpirun -np 2 bench_reduce_scatter [--json] [MEBIBYTES [ROUNDS]], each from 1 to 4096\n");
  }
  MPI_Finalize();
  return usable ? 0 : 2;
}
