#include "offload/kernels/host_kernels.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "base/thread_pool.h"
#include "offload/kernels/moment_codes.h"
#include "offload/kernels/vector_kernels.h"

namespace dt::offload {
namespace {

/// A thread takes this many elements at a time. The number is fixed, so that sums do not depend on the number of
/// threads.
constexpr std::int64_t kChunk = std::int64_t{1} << 17;
static_assert(kChunk % codes::kBlock == 0, "no block of coded moments may span two chunks");

std::int64_t chunks_in(std::int64_t count) {
  return (count + kChunk - 1) / kChunk;
}

Range chunk_of(std::int64_t count, std::int64_t chunk) {
  return {chunk * kChunk, std::min((chunk + 1) * kChunk, count)};
}

double sum_over_chunks(const HostKernels::ForEach& for_each, std::int64_t count,
                       const std::function<double(Range)>& sum_of) {
  std::vector<double> sums(chunks_in(count));
  for_each(std::ssize(sums), [&](std::int64_t chunk) { sums[chunk] = sum_of(chunk_of(count, chunk)); });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

const VectorKernels& kernels_for(InstructionSet set) {
  const VectorKernels* kernels = find_vector_kernels(set);
  if (kernels == nullptr) {
    throw std::invalid_argument("this processor cannot run the " + std::string(name_of(set)) + " kernels");
  }
  return *kernels;
}

const VectorKernels& fastest_kernels() {
  static const VectorKernels& kernels = kernels_for(supported_instruction_sets().front());
  return kernels;
}

} // namespace

std::vector<InstructionSet> supported_instruction_sets() {
  std::vector sets{InstructionSet::Avx512, InstructionSet::Avx2, InstructionSet::Neon, InstructionSet::Portable};
  std::erase_if(sets, [](InstructionSet set) { return find_vector_kernels(set) == nullptr; });
  return sets;
}

std::string_view name_of(InstructionSet set) {
  switch (set) {
    case InstructionSet::Avx512:
      return "AVX-512";
    case InstructionSet::Avx2:
      return "AVX2";
    case InstructionSet::Neon:
      return "NEON";
    case InstructionSet::Portable:
      break;
  }
  return "portable";
}

struct HostKernels::State {
  State(int threads, InstructionSet set) : kernels(&kernels_for(set)), pool(threads - 1) {}

  const VectorKernels* kernels;
  ThreadPool pool;
  ForEach for_each = [this](std::int64_t count, const auto& task) { pool.for_each(count, task); };
};

HostKernels::HostKernels(int threads) : HostKernels(threads, supported_instruction_sets().front()) {}

HostKernels::HostKernels(int threads, InstructionSet set) : state_(std::make_unique<State>(threads, set)) {}

HostKernels::HostKernels(ForEach for_each) : HostKernels(1) {
  state_->for_each = std::move(for_each);
}

HostKernels::~HostKernels() = default;

void HostKernels::adamw(std::span<const AdamWRun> runs) {
  // Chunks are cut from the runs laid end to end, so that many small runs share one and a huge run fills many.
  std::vector<std::int64_t> starts{0};
  starts.reserve(runs.size() + 1);
  for (const AdamWRun& run : runs) {
    if (run.gradient_element != Element::Fp32 && run.gradient_element != run.master.element) {
      throw std::invalid_argument("a gradient must be of its weights' type, or fp32");
    }
    if (run.step < 1) {
      throw std::invalid_argument("AdamW's steps count from 1");
    }
    if (run.coded.has_value() != runs.front().coded.has_value() ||
        (run.coded && run.master.count % codes::kBlock != 0)) {
      throw std::invalid_argument("coded moments come in whole blocks, and apart from others");
    }
    if (run.master.count > 0 && run.master.rest == nullptr && run.master.element != Element::Fp32 &&
        !(run.coded && run.master.element == Element::Bf16)) {
      throw std::invalid_argument("16-bit weights need masters, unless they are bf16 with coded moments");
    }
    starts.push_back(starts.back() + run.master.count);
  }
  state_->for_each(chunks_in(starts.back()), [&](std::int64_t index) {
    const Range chunk = chunk_of(starts.back(), index);
    for (auto i = std::ranges::upper_bound(starts, chunk.begin) - starts.begin() - 1; starts[i] < chunk.end; ++i) {
      const Range part{std::max(chunk.begin, starts[i]) - starts[i], std::min(chunk.end, starts[i + 1]) - starts[i]};
      state_->kernels->adamw(runs[i], part);
    }
  });
}

double HostKernels::sum_of_squares(const void* values, Element element, std::int64_t count) {
  return sum_over_chunks(state_->for_each, count,
                         [&](Range chunk) { return state_->kernels->sum_of_squares(values, element, chunk); });
}

double HostKernels::accumulate(void* sum, Element sum_element, const void* addend, Element addend_element,
                               std::int64_t count, float factor, bool overwrite) {
  if (sum_element != Element::Fp32 && sum_element != addend_element) {
    throw std::invalid_argument("a sum must be of its addend's type, or fp32");
  }
  const Accumulation job{sum, sum_element, addend, addend_element, factor, overwrite};
  return sum_over_chunks(state_->for_each, count, [&](Range chunk) { return state_->kernels->accumulate(job, chunk); });
}

void store_masters(const MasterWeights& to, const float* masters) {
  fastest_kernels().store_masters(to, masters);
}

void load_masters(const MasterWeights& from, float* masters) {
  fastest_kernels().load_masters(from, masters);
}

} // namespace dt::offload
