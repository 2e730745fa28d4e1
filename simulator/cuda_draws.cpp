#include "simulator/cuda_draws.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

namespace dt::sim {
namespace {

/// CUDA's generator takes only multiples of this as its offset.
constexpr std::uint64_t kOffsetOfADraw = 4;
/// Recomputation returns to recent states, and these many are kept so that it need not draw from the seed on.
constexpr std::size_t kStatesKept = 256;

struct KeptState {
  std::uint64_t offset;
  at::mt19937 engine;
};

struct KeptStates {
  std::mutex mutex;
  std::deque<KeptState> newest_first;
};

KeptStates& kept_states() {
  static auto* const only = new KeptStates;
  return *only;
}

at::mt19937 engine_at(std::uint64_t seed, std::uint64_t offset) {
  const std::scoped_lock lock(kept_states().mutex);
  const auto& states = kept_states().newest_first;
  const auto found = std::ranges::find_if(
      states, [&](const KeptState& state) { return state.engine.seed() == seed && state.offset <= offset; });
  KeptState state = found != states.end() ? *found : KeptState{0, at::mt19937(seed)};
  for (; state.offset < offset; state.offset += kOffsetOfADraw) {
    state.engine();
  }
  return state.engine;
}

/// The engine keeps no count, so this looks for the next two numbers of `end` among those that follow `start`.
std::uint64_t draws_between(at::mt19937 start, at::mt19937 end) {
  const std::uint32_t first = end();
  const std::uint32_t second = end();
  std::uint64_t count = 0;
  for (std::uint32_t one = start(), next = start(); one != first || next != second;
       one = std::exchange(next, start())) {
    ++count;
  }
  return count;
}

} // namespace

CudaDraws::CudaDraws(at::Generator cuda)
    : cuda_(std::move(cuda)),
      host_(at::detail::createCPUGenerator()),
      start_(engine_at(cuda_.current_seed(), cuda_.get_offset())) {
  host_.get<at::CPUGeneratorImpl>()->set_engine(start_);
}

void CudaDraws::finish() {
  const at::mt19937 end = host_.get<at::CPUGeneratorImpl>()->engine();
  cuda_.set_offset(cuda_.get_offset() + (kOffsetOfADraw * draws_between(start_, end)));
  const std::scoped_lock lock(kept_states().mutex);
  auto& states = kept_states().newest_first;
  states.push_front({cuda_.get_offset(), end});
  if (states.size() > kStatesKept) {
    states.pop_back();
  }
}

} // namespace dt::sim
