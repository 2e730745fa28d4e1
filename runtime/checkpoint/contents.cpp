#include "runtime/checkpoint/contents.h"

#include <ATen/Context.h>
#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <unordered_map>

namespace dt::runtime::checkpoint {
namespace {

Range weights_of(const Array& array, Range entries) {
  const std::int64_t start = array.parameter.begin;
  return array.parameter.intersect({start + (entries.begin * array.block), start + (entries.end * array.block)});
}

HeldParameter hold(TrainedBucket& trained, const UpdateRule& rule, std::size_t index, const std::string& name) {
  const Parameter& parameter = trained.bucket.parameters[index];
  HeldParameter held{.member = &trained.members[index]};
  held.arrays.push_back({.key = kWeightsPrefix + name,
                         .shape = parameter.tensor.sizes().vec(),
                         .state = trained.state.get(),
                         .parameter = parameter.range});
  for (const StateArray& array : rule.arrays()) {
    TORCH_INTERNAL_ASSERT(partition::kAlignment % array.block == 0, "a block of the state would span two ranks");
    held.arrays.push_back({.key = fmt::format("state/{}/{}", name, array.name),
                           .dtype = array.dtype,
                           .shape = {(parameter.range.size() + array.block - 1) / array.block},
                           .state = trained.state.get(),
                           .index = held.arrays.size() - 1,
                           .block = array.block,
                           .parameter = parameter.range});
  }
  for (const auto& [statistic, blocks, origin] : trained.state->statistics().of(index)) {
    if (statistic.running) {
      const std::int64_t count = offload::round_up(parameter.range.size(), statistic.block) / statistic.block;
      held.arrays.push_back({.key = fmt::format("state/{}/{}", name, statistic.name),
                             .shape = {count * statistic.width},
                             .state = trained.state.get(),
                             .origin = origin,
                             .block = statistic.block,
                             .width = statistic.width,
                             .parameter = parameter.range});
    }
  }
  return held;
}

} // namespace

Range Array::entries_in(Range range) const {
  const Range own = range.intersect(parameter);
  if (own.empty()) {
    return {};
  }
  return {(own.begin - parameter.begin) / block * width, (own.end - parameter.begin + block - 1) / block * width};
}

Range Array::entries_from(Range range) const {
  const std::int64_t skipped = std::max<std::int64_t>(range.begin - parameter.begin, 0);
  return entries_in({parameter.begin + offload::round_up(skipped, block), range.end});
}

at::Tensor Array::read(Range entries) const {
  if (origin) {
    return state->read_statistics({*origin + entries.begin, *origin + entries.end});
  }
  const Range range = weights_of(*this, entries);
  return index ? state->read_array(*index, range) : state->read(range);
}

void Array::write(Range entries, const at::Tensor& values) const {
  if (origin) {
    state->write_statistics({*origin + entries.begin, *origin + entries.end}, values);
  } else if (index) {
    state->write_array(*index, weights_of(*this, entries), values);
  } else {
    state->write(weights_of(*this, entries), values);
  }
}

Contents::Contents(EngineImpl& impl) {
  std::size_t optimizer = 0;
  for (ShardedOptimizer& sharded : impl.optimizers()) {
    if (!sharded.is_external()) {
      add(sharded, optimizer);
    }
    ++optimizer;
  }
  for (const c10::Device device : {c10::Device(c10::kCPU), impl.rank().device.id()}) {
    generators.emplace(fmt::format("random/{}/{}", impl.rank().world.rank(), c10::DeviceTypeName(device.type(), true)),
                       at::globalContext().defaultGenerator(device));
  }
}

void Contents::add(ShardedOptimizer& sharded, std::size_t optimizer) {
  std::unordered_map<const c10::TensorImpl*, std::vector<std::string>> names;
  for (std::size_t model = 0; model < sharded.models().size(); ++model) {
    const std::string place = model_place(optimizer, model);
    for (const auto& [name, tensor] : sharded.models()[model].parameters) {
      names[tensor.unsafeGetTensorImpl()].push_back(place + name);
    }
    for (const auto& [name, tensor] : sharded.models()[model].buffers) {
      buffers.push_back({place + name, tensor});
    }
  }
  auto number = sharded.numbers().begin();
  for (const char* name : sharded.rule().passes().numbers) {
    numbers.emplace(fmt::format("numbers/{}/{}", optimizer, name), &*number++);
  }
  std::vector<TrainedBucket*> order;
  for (TrainedBucket& trained : sharded.buckets()) {
    order.push_back(&trained);
  }
  std::ranges::stable_sort(order, std::greater{}, &TrainedBucket::last_submitted);
  for (TrainedBucket* trained : order) {
    HeldBucket& held = buckets.emplace_back(HeldBucket{.bucket = &trained->bucket});
    for (std::size_t index = 0; index < trained->members.size(); ++index) {
      const auto& own = names.at(trained->bucket.parameters[index].tensor.unsafeGetTensorImpl());
      held.parameters.push_back(hold(*trained, sharded.rule(), index, own.front()));
      for (std::size_t other = 1; other < own.size(); ++other) {
        aliases.emplace(kWeightsPrefix + own[other], kWeightsPrefix + own.front());
      }
    }
  }
}

std::string model_place(std::size_t optimizer, std::size_t model) {
  return fmt::format("{}/{}/", optimizer, model);
}

std::string buffers_prefix(int rank) {
  return fmt::format("buffers/{}/", rank);
}

std::string own_prefix(int rank) {
  return fmt::format("own/{}/", rank);
}

} // namespace dt::runtime::checkpoint
