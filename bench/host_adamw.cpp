// The host update of bf16 weights, against the speed of memory and against the same update made of LibTorch operators.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>
#include <limits>

#include "offload/kernels/host_kernels.h"
#include "offload/kernels/moment_codes.h"
#include "offload/kernels/thread_pool.h"

namespace dt::offload {
namespace {

constexpr double kMemoryGoal = 0.9;
constexpr double kLibTorchGoal = 2;
constexpr double kEightBitGoal = 1;
/// The update reads 14 bytes of each parameter, and writes all but the gradient's 2.
constexpr double kBytesMoved = 26;

struct Options {
  int millions = 100;
  int rounds = 15;
};

struct Contender {
  std::string_view name;
  std::function<void()> run;
  double best_seconds = std::numeric_limits<double>::infinity();
};

struct Arrays {
  explicit Arrays(std::int64_t count)
      : gradient(at::randn({count}).to(at::kBFloat16)),
        weight(gradient.clone()),
        rest(at::zeros({count}, at::kShort)),
        exp_avg(at::zeros({count})),
        exp_avg_sq(at::zeros({count})),
        codes(at::zeros({2, count}, at::kByte)),
        scales(at::zeros({2, count / codes::kBlock})),
        master(weight.to(at::kFloat)),
        wide_gradient(at::zeros({count})) {}

  at::Tensor gradient;
  at::Tensor weight;
  at::Tensor rest;
  at::Tensor exp_avg;
  at::Tensor exp_avg_sq;
  at::Tensor codes;
  at::Tensor scales;
  // Only LibTorch's way needs these two.
  at::Tensor master;
  at::Tensor wide_gradient;
};

/// Touches what the update touches, with next to no arithmetic. `zero` hides from the compiler that nothing changes.
#ifdef __x86_64__
[[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#endif
void read_modify_write(const std::uint16_t* __restrict gradient, std::uint16_t* __restrict weight,
                       std::uint16_t* __restrict rest, float* __restrict exp_avg, float* __restrict exp_avg_sq,
                       std::int64_t count, std::uint16_t zero) {
  for (std::int64_t i = 0; i < count; ++i) {
    weight[i] ^= gradient[i] & zero;
    rest[i] ^= zero;
    exp_avg[i] += static_cast<float>(zero);
    exp_avg_sq[i] += static_cast<float>(zero);
  }
}

void plain_loop(const AdamWRun& run, ThreadPool& pool, int threads) {
  const volatile std::uint16_t zero = 0;
  const std::int64_t share = ((run.master.count / threads / 64) + 1) * 64;
  pool.for_each(threads, [&](std::int64_t thread) {
    const std::int64_t i = std::min(thread * share, run.master.count);
    read_modify_write(static_cast<const std::uint16_t*>(run.gradient) + i,
                      static_cast<std::uint16_t*>(run.master.weight) + i,
                      static_cast<std::uint16_t*>(run.master.rest) + i, run.exp_avg + i, run.exp_avg_sq + i,
                      std::min(share, run.master.count - i), zero);
  });
}

void norm_and_update(HostKernels& kernels, AdamWRun run) {
  run.gradient_factor = 1 / std::sqrt(kernels.sum_of_squares(run.gradient, run.gradient_element, run.master.count));
  kernels.adamw({&run, 1});
}

void libtorch_update(const Arrays& arrays, const AdamWRun& run) {
  arrays.wide_gradient.copy_(arrays.gradient);
  arrays.wide_gradient.mul_(1 / at::linalg_vector_norm(arrays.wide_gradient).item<double>());
  at::_fused_adamw_({arrays.master}, {arrays.wide_gradient}, {arrays.exp_avg}, {arrays.exp_avg_sq}, {}, {at::ones({})},
                    run.lr, run.beta1, run.beta2, run.weight_decay, run.eps, /*amsgrad=*/false, /*maximize=*/false);
  arrays.weight.copy_(arrays.master);
}

/// The contenders take turns, so that a busy spell of the machine slows them all.
void race(std::span<Contender> contenders, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    for (Contender& contender : contenders) {
      // LibTorch's threads spin for a while after their work.
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      const auto start = std::chrono::steady_clock::now();
      contender.run();
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      contender.best_seconds = std::min(contender.best_seconds, elapsed.count());
    }
  }
}

bool report(std::string_view against, double ratio, double goal) {
  fmt::print("{:<46}{:6.2f}x   goal {:.1f}x: {}\n", against, ratio, goal, ratio >= goal ? "met" : "MISSED");
  return ratio >= goal;
}

bool measure(const Options& options) {
  const std::int64_t count = options.millions * std::int64_t{1'000'000} / codes::kBlock * codes::kBlock;
  const int threads = at::get_num_threads();
  const Arrays arrays(count);
  const AdamWRun run{.master = {Element::Bf16, arrays.weight.data_ptr(), arrays.rest.data_ptr(), count},
                     .exp_avg = arrays.exp_avg.data_ptr<float>(),
                     .exp_avg_sq = arrays.exp_avg_sq.data_ptr<float>(),
                     .gradient = arrays.gradient.data_ptr(),
                     .gradient_element = Element::Bf16,
                     .lr = 1e-5,
                     .beta1 = 0.9,
                     .beta2 = 0.999,
                     .eps = 1e-8,
                     .weight_decay = 0.01};
  AdamWRun coded = run;
  coded.coded = {static_cast<std::int8_t*>(arrays.codes[0].data_ptr()), arrays.codes[1].data_ptr<std::uint8_t>(),
                 arrays.scales[0].data_ptr<float>(), arrays.scales[1].data_ptr<float>()};
  AdamWRun without_masters = coded;
  without_masters.master.rest = nullptr;
  HostKernels kernels(threads);
  ThreadPool pool(threads);
  auto contenders = std::to_array<Contender>({
      {"plain read-modify-write loop", [&] { plain_loop(run, pool, threads); }},
      {"dt: update", [&] { kernels.adamw({&run, 1}); }},
      {"dt: norm, update", [&] { norm_and_update(kernels, run); }},
      {"LibTorch: cast, norm, scale, fused AdamW, copy", [&] { libtorch_update(arrays, run); }},
      {"dt: update, 8bit", [&] { kernels.adamw({&coded, 1}); }},
      {"dt: update, 8bit_sr", [&] { kernels.adamw({&without_masters, 1}); }},
  });
  fmt::print("{} M bf16 parameters, {}, threads: {}, best of {} rounds\n\n", options.millions,
             name_of(supported_instruction_sets().front()), threads, options.rounds);
  race(contenders, options.rounds);
  for (const Contender& contender : contenders) {
    fmt::print("{:<46}{:7.1f} ms {:6.2f} G parameters/s\n", contender.name, contender.best_seconds * 1e3,
               static_cast<double>(count) / contender.best_seconds / 1e9);
  }
  const auto& [plain, update, with_norm, libtorch, eight_bit, eight_bit_sr] = contenders;
  fmt::print("\nThe update moves {:.1f} GB/s.\n", kBytesMoved * static_cast<double>(count) / update.best_seconds / 1e9);
  const bool near_memory =
      report("update against the plain loop", plain.best_seconds / update.best_seconds, kMemoryGoal);
  const bool beats_libtorch =
      report("norm and update against LibTorch", libtorch.best_seconds / with_norm.best_seconds, kLibTorchGoal);
  const double slower_coded = std::max(eight_bit.best_seconds, eight_bit_sr.best_seconds);
  const bool coded_keeps_up =
      report("the slower 8-bit update against fp32", update.best_seconds / slower_coded, kEightBitGoal);
  return near_memory && beats_libtorch && coded_keeps_up;
}

bool parse_count(std::string_view text, int& count) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  return error == std::errc() && end == text.end() && count > 0;
}

} // namespace
} // namespace dt::offload

int main(int argc, char** argv) {
  using dt::offload::parse_count;
  dt::offload::Options options;
  if (argc > 3 || (argc > 1 && !parse_count(argv[1], options.millions)) ||
      (argc > 2 && !parse_count(argv[2], options.rounds))) {
    std::fputs("usage: bench_host_adamw [MILLIONS_OF_PARAMETERS [ROUNDS]]\n", stderr);
    return 2;
  }
  return dt::offload::measure(options) ? 0 : 1;
}
