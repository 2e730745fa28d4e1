#include "runtime/optim/statistics.h"

namespace dt::runtime {
namespace {

/// The blocks that have any of a parameter's `elements`.
Range blocks_with(Range elements, std::int64_t block) {
  return elements.empty() ? Range() : Range{elements.begin / block, offload::round_up(elements.end, block) / block};
}

} // namespace

Statistics::Statistics(const UpdateRule& rule, const Bucket& bucket,
                       const std::function<at::Tensor(std::int64_t)>& zeros)
    : rule_(rule), bucket_(bucket) {
  std::int64_t end = totals().end;
  for (std::size_t index = 0; index < bucket.parameters.size(); ++index) {
    const Parameter& parameter = bucket.parameters[index];
    if (parameter.range.empty()) {
      continue;
    }
    for (const Statistic& statistic : rule.statistics(parameter.tensor.sizes())) {
      const Range blocks =
          blocks_with(parameter.range.intersect(bucket.shard).within(parameter.range), statistic.block);
      const Held held{statistic, blocks, end - (blocks.begin * statistic.width)};
      end += blocks.size() * statistic.width;
      find_splits(index, held);
      parameters_.resize(bucket.parameters.size());
      parameters_[index].shape = parameter.tensor.sizes().vec();
      parameters_[index].held.push_back(held);
    }
  }
  if (rule.passes().count > 0) {
    memory_ = zeros(end);
  }
}

void Statistics::find_splits(std::size_t parameter, const Held& held) {
  const Range range = bucket_.parameters[parameter].range;
  const std::int64_t shard = bucket_.shard.size(); // All ranks' shards have this size.
  std::int64_t last = -1;
  for (std::int64_t edge = offload::round_up(range.begin, shard); edge < range.end; edge += shard) {
    const std::int64_t block = (edge - range.begin) / held.statistic.block;
    if ((edge - range.begin) % held.statistic.block != 0 && block != last) {
      const Range own = held.blocks.intersect({block, block + 1});
      splits_.push_back(
          {parameter, held.statistic.pass, held.statistic.width, own.empty() ? Range() : held.entries_of(own)});
      last = block;
    }
  }
}

std::span<const Statistics::Held> Statistics::of(std::size_t parameter) const {
  return is_per_parameter() ? parameters_[parameter].held : std::span<const Held>();
}

void Statistics::begin(int pass, const std::vector<Segment>& segments) const {
  if (pass == 0 && !totals().empty()) {
    entries(totals()).zero_();
  }
  for (const Segment& segment : segments) {
    for (const Held& held : of(segment.parameter)) {
      if (held.statistic.pass != pass) {
        continue;
      }
      const at::Tensor sums = entries(held.entries_of(held.blocks));
      if (!held.statistic.running) {
        sums.zero_();
        continue;
      }
      sums.mul_(rule_.decay(segment.step));
      // The ranks' sums of a split block are added up, so only the rank with its first weight carries the past over.
      const std::int64_t first = bucket_.parameters[segment.parameter].range.begin;
      if (first + (held.blocks.begin * held.statistic.block) < bucket_.shard.begin) {
        sums.narrow(0, 0, held.statistic.width).zero_();
      }
    }
  }
}

void Statistics::attach(TensorRun& run, std::size_t parameter, Range range) const {
  if (!totals().empty()) {
    run.totals = entries(totals());
  }
  if (is_per_parameter()) {
    const Range whole = bucket_.parameters[parameter].range;
    run.shape = parameters_[parameter].shape;
    run.elements = range.intersect(whole).within(whole);
    for (const Held& held : of(parameter)) {
      const Range blocks = blocks_with(run.elements, held.statistic.block);
      run.statistics.push_back(entries(held.entries_of(blocks)).view({blocks.size(), held.statistic.width}));
    }
  }
}

} // namespace dt::runtime
