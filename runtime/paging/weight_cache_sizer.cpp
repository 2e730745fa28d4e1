#include "runtime/paging/weight_cache_sizer.h"

#include <fmt/format.h>
#include <malloc.h>

#include <algorithm>
#include <array>
#include <iostream>
#include <utility>

namespace dt::runtime {
namespace {

/// This part of the measured peak is kept free, for fragmentation and for steps that need a little more.
constexpr std::int64_t kMarginDivisor = 8;

/// A cache that halving leaves smaller than this is given up whole.
constexpr std::int64_t kLeastWorthKeeping = std::int64_t{256} << 20;

std::int64_t halved(std::int64_t cache) {
  return cache / 2 >= kLeastWorthKeeping ? cache / 2 : 0;
}

} // namespace

void WeightCacheSizer::follow(Caches caches, Observer observer) {
  planned_ = std::move(caches);
  observer_ = std::move(observer);
}

void WeightCacheSizer::enter(const std::string& phase, double times) {
  if (observer_) {
    observer_(phase, times);
  }
  if (std::exchange(phase_, phase) != phase) {
    shrink();
    ::malloc_trim(0); // A plan does not count what the heap has kept of the last phase.
    refit();
  }
}

bool WeightCacheSizer::make_room() {
  if (!planned_) {
    const bool cached = room_ > 0 && cap_ != 0;
    cap_ = 0;
    shrink();
    return cached;
  }
  std::int64_t& cache = (*planned_)[phase_];
  const bool cached = cache > 0;
  cache = halved(cache);
  shrink();
  refit();
  return cached;
}

offload::Answer WeightCacheSizer::give_way(bool in_backward) {
  const offload::Answer answer = pager_.drop_cache();
  if (answer != offload::Answer::Freed) {
    return answer;
  }
  state_ = State::Shrunk;
  if (planned_) {
    (*planned_)[phase_] = halved((*planned_)[phase_]);
    std::cerr << fmt::format("dt: {} ran out of device memory, and goes on with fewer cached weights.\n",
                             rank_.memory.who());
  }
  needs_whole_step_ = true;
  if (in_backward) {
    before_backward();
  }
  return answer;
}

void WeightCacheSizer::after_lone_change() {
  if (pager_.fit()) {
    state_ = State::Shrunk;
    refit();
  }
}

void WeightCacheSizer::refit() {
  if (planned_ && state_ == State::Shrunk) {
    grow((*planned_)[phase_]);
  }
}

void WeightCacheSizer::grow(std::int64_t bytes) {
  state_ = State::Grown;
  for (std::int64_t size = bytes; size > 0; size = halved(size)) {
    try {
      pager_.grow(size);
      return;
    } catch (const c10::OutOfMemoryError&) {
      std::cerr << fmt::format("dt: {} ran out of device memory for {} of cached weights, and keeps {}.\n",
                               rank_.memory.who(), format_bytes(size), halved(size) > 0 ? "half of that" : "none");
    }
  }
}

void WeightCacheSizer::shrink() {
  pager_.shrink();
  state_ = State::Shrunk;
}

// The measurement starts here, so that it leaves out whatever the shrinking made room for. The activations that forward
// saved are still alive, and count.
void WeightCacheSizer::before_backward() {
  if (!planned_ && state_ == State::Shrunk) {
    rank_.device.empty_cache();
    sample();
    measured_peak_ = 0;
    measured_steps_ = 0;
    state_ = State::Measuring;
  }
}

void WeightCacheSizer::after_step() {
  if (planned_) {
    refit();
    return;
  }
  const auto& budget = rank_.device.backend().budget;
  if (state_ == State::Measuring) {
    sample();
    if (!budget || !unreported_peak_) { // On the CPU activations cannot be measured.
      room_ = cap_.value_or(0);
    } else if (++measured_steps_ > 1 || (step_peak_ && !needs_whole_step_)) {
      needs_whole_step_ = false;
      step_peak_ = std::max(step_peak_.value_or(0), measured_peak_);
      room_ =
          std::clamp<std::int64_t>(*budget - *step_peak_ - (*step_peak_ / kMarginDivisor), 0, cap_.value_or(*budget));
    } else {
      room_ = -1;
    }
  }
  // All take the least room of any: with caches of one size, ranks want the same gathers.
  std::array<double, 1> negated{-static_cast<double>(room_)};
  rank_.sequencer.together("sizing the weight cache", [&] { rank_.world.all_reduce(negated, comm::Combine::Max); });
  if (state_ == State::Measuring && negated[0] <= 0) {
    grow(static_cast<std::int64_t>(-negated[0]));
  }
}

std::optional<std::int64_t> WeightCacheSizer::take_peak() {
  sample();
  return std::exchange(unreported_peak_, std::nullopt);
}

void WeightCacheSizer::sample() {
  if (const auto peak = rank_.device.take_peak()) {
    measured_peak_ = std::max(measured_peak_, *peak);
    unreported_peak_ = std::max(unreported_peak_.value_or(0), *peak);
  }
}

} // namespace dt::runtime
