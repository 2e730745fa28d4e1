#include "runtime/optim/passes.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

namespace dt::runtime {
namespace {

/// An all-reduce of split blocks takes no further block once it has this many entries.
constexpr std::int64_t kMostExchanged = std::int64_t{1} << 18;

struct SplitOfState {
  OptimizerState* state = nullptr;
  Statistics::Split split;
};

/// Collective. Replaces each rank's sums of these blocks, which have `count` entries in all, by those of all ranks.
void add_up(const RankContext& rank, std::span<const SplitOfState> blocks, std::int64_t count) {
  // The all-reduce holds a copy from each rank.
  const auto booked = rank.memory.ledger().add(offload::Tier::Host, Purpose::TransferBuffers,
                                               count * std::int64_t{sizeof(double)} * (rank.world.size() + 1));
  std::vector<double> sums(count);
  double* place = sums.data();
  for (const auto& [state, split] : blocks) {
    if (!split.entries.empty()) {
      const at::Tensor own = state->read_statistics(split.entries);
      rank.memory.access([&] { std::copy_n(own.const_data_ptr<float>(), split.width, place); });
    }
    place += split.width;
  }
  rank.sequencer.together("the optimizer's statistics", [&] { rank.world.all_reduce(sums, comm::Combine::Sum); });
  place = sums.data();
  for (const auto& [state, split] : blocks) {
    if (!split.entries.empty()) {
      const at::Tensor all = at::empty({split.width}, at::kFloat);
      std::copy_n(place, split.width, all.data_ptr<float>());
      state->write_statistics(split.entries, all);
    }
    place += split.width;
  }
}

void add_up_splits(const RankContext& rank, int pass, const std::vector<TrainedBucket*>& buckets) {
  std::vector<SplitOfState> blocks;
  std::int64_t count = 0;
  for (TrainedBucket* trained : buckets) {
    for (const Statistics::Split& split : trained->state->statistics().splits()) {
      if (split.pass == pass && trained->members[split.parameter].is_stepping()) {
        blocks.push_back({trained->state.get(), split});
        count += split.width;
      }
      if (count >= kMostExchanged) {
        add_up(rank, std::exchange(blocks, {}), std::exchange(count, 0));
      }
    }
  }
  if (count > 0) {
    add_up(rank, blocks, count);
  }
}

std::vector<double> add_up_totals(const RankContext& rank, int count, const std::vector<TrainedBucket*>& buckets) {
  std::vector<double> totals(count);
  for (const TrainedBucket* trained : buckets) {
    if (trained->bucket.is_sharded() || rank.world.rank() == 0) { // Whole buckets are the same on every rank.
      const at::Tensor own = trained->state->read_statistics(trained->state->statistics().totals());
      rank.memory.access([&] {
        std::ranges::transform(totals, std::span(own.const_data_ptr<float>(), count), totals.begin(), std::plus{});
      });
    }
  }
  rank.sequencer.together("the optimizer's totals", [&] { rank.world.all_reduce(totals, comm::Combine::Sum); });
  return totals;
}

} // namespace

std::vector<double> run_passes(const RankContext& rank, const Passes& passes,
                               const std::vector<BucketUpdate>& stepping) {
  const auto waiting = rank.timeline.span(offload::Lane::HostWait, "the optimizer's statistics");
  std::vector<TrainedBucket*> buckets;
  buckets.reserve(stepping.size());
  for (const BucketUpdate& each : stepping) {
    buckets.push_back(each.trained);
  }
  std::ranges::sort(buckets, {}, [](const TrainedBucket* trained) { return trained->bucket.id; });
  for (int pass = 0; pass < passes.count; ++pass) {
    for (const auto& [trained, update] : stepping) {
      if (trained->state->statistics().is_per_parameter()) { // A checkpoint holds those, and a pass changes them.
        trained->bucket.await_saved();
      }
      trained->state->measure(pass, update);
    }
    rank.worker.finish_all();
    add_up_splits(rank, pass, buckets);
  }
  return passes.totals > 0 ? add_up_totals(rank, passes.totals, buckets) : std::vector<double>();
}

} // namespace dt::runtime
