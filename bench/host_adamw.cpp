// The host update of bf16 weights, against the speed of memory and against the same update made of LibTorch operators.
// Prints each round's seconds as a line of JSON, for `bench/run update`.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <utility>

#include "base/thread_pool.h"
#include "offload/kernels/host_kernels.h"
#include "offload/kernels/moment_codes.h"

namespace dt::offload {
namespace {

struct Options {
  int millions = 100;
  int rounds = 15;
};

struct Contender {
  std::string_view name;
  std::function<void()> run;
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

void plain_loop(const AdamWRun& run, dt::ThreadPool& pool, int threads) {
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

/// As much arithmetic as the whole run, on so few elements that none has to come from memory.
void in_the_cache(HostKernels& kernels, AdamWRun run) {
  constexpr std::int64_t kFew = 64 * codes::kBlock;
  for (std::int64_t left = std::exchange(run.master.count, kFew); left > 0; left -= kFew) {
    kernels.adamw({&run, 1});
  }
}

void libtorch_update(const Arrays& arrays, const AdamWRun& run) {
  arrays.wide_gradient.copy_(arrays.gradient);
  arrays.wide_gradient.mul_(1 / at::linalg_vector_norm(arrays.wide_gradient).item<double>());
  at::_fused_adamw_({arrays.master}, {arrays.wide_gradient}, {arrays.exp_avg}, {arrays.exp_avg_sq}, {}, {at::ones({})},
                    run.lr, run.beta1, run.beta2, run.weight_decay, run.eps, /*amsgrad=*/false, /*maximize=*/false);
  arrays.weight.copy_(arrays.master);
}

/// The contenders take turns, so that a busy spell of the machine slows them all.
void race(std::span<const Contender> contenders, int rounds) {
  for (int round = 0; round < rounds; ++round) {
    std::vector<std::string> fields;
    for (const Contender& contender : contenders) {
      // LibTorch's threads spin for a while after their work, and bench/run stops this process after each round.
      std::this_thread::sleep_for(std::chrono::milliseconds(30));
      const auto start = std::chrono::steady_clock::now();
      contender.run();
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      fields.push_back(fmt::format(R"("{}": {})", contender.name, elapsed.count()));
    }
    fmt::print("{{{}}}\n", fmt::join(fields, ", "));
    std::fflush(stdout);
  }
}

void measure(const Options& options) {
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
  dt::ThreadPool pool(threads - 1);
  const auto contenders = std::to_array<Contender>({
      {"a plain loop", [&] { plain_loop(run, pool, threads); }},
      {"dt", [&] { kernels.adamw({&run, 1}); }},
      {"dt with its norm", [&] { norm_and_update(kernels, run); }},
      {"LibTorch with its norm", [&] { libtorch_update(arrays, run); }},
      {"dt, 8bit", [&] { kernels.adamw({&coded, 1}); }},
      {"dt, 8bit_sr", [&] { kernels.adamw({&without_masters, 1}); }},
      {"dt, in the cache", [&] { in_the_cache(kernels, run); }},
      {"dt, 8bit, in the cache", [&] { in_the_cache(kernels, coded); }},
  });
  race(contenders, options.rounds);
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
  dt::offload::measure(options);
}
