#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <utility>

#include "dt/checkpoint.h"
#include "runtime/access.h"
#include "runtime/checkpoint/contents.h"
#include "runtime/checkpoint/reader.h"

namespace dt::runtime::checkpoint {
namespace {

/// Puts one checkpoint into one engine.
class Restore {
 public:
  Restore(const Reader& reader, EngineImpl& impl)
      : reader_(reader), manifest_(reader.manifest()), impl_(impl), contents_(impl) {}

  void check() const {
    if (manifest_.optimizers.size() != impl_.optimizers().size()) {
      refuse(fmt::format("it holds {} optimizers, and the engine has {}", manifest_.optimizers.size(),
                         impl_.optimizers().size()));
    }
    std::set<std::string> expected;
    for (const HeldBucket& held : contents_.buckets) {
      for (const HeldParameter& parameter : held.parameters) {
        expect("parameter", parameter.arrays.front().key, kWeightsPrefix, parameter.arrays.front().shape, expected);
      }
    }
    refuse_others("parameter", kWeightsPrefix, expected);
    for (const NamedTensor& buffer : contents_.buffers) {
      expect("buffer", buffers_prefix(0) + buffer.name, buffers_prefix(0), buffer.tensor.sizes().vec(), expected);
    }
    refuse_others("buffer", buffers_prefix(0), expected);
    check_optimizers();
    check_arrays();
  }

  void load() {
    const c10::NoGradGuard no_grad;
    for (ShardedOptimizer& sharded : impl_.optimizers()) {
      sharded.await_saved();
      sharded.expect_restore();
      if (!impl_.is_exposed(sharded)) { // As in PyTorch, loading leaves `.grad()` alone.
        sharded.window().resting = false;
        impl_.zero_grad(sharded);
      }
    }
    impl_.come_to_rest();
    Peers peers(impl_.rank(), "restoring a checkpoint");

    std::vector<std::shared_ptr<Gate::Change>> changes;
    for (const HeldBucket& held : contents_.buckets) {
      static_cast<void>(held.bucket->gate.pass());
      changes.push_back(held.bucket->gate.close());
      ask_for_shard(held);
    }
    const auto buffers = ask_for_buffers(peers);
    const auto generators = ask_for_generators();
    for (const auto& [key, number] : contents_.numbers) {
      requests_[key] = Request::to_fill(at::from_blob(number, {1}, at::kDouble));
    }
    reader_.deliver(peers, requests_);
    for (const auto& [buffer, values] : buffers) {
      buffer.copy_(values);
    }
    for (auto [generator, state] : generators) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
    load_settings();
    changes.clear(); // The gates need no fence, since each write has ended when it returns.
    impl_.rank().sequencer.together("the end of restoring a checkpoint");
  }

 private:
  [[noreturn]] void refuse(const std::string& difference) const {
    throw InputError(fmt::format(
        "the checkpoint {} is not of the models that are being trained: {}. Resume with the models and the settings "
        "that made it.",
        reader_.folder().string(), difference));
  }

  /// Takes a key without its prefix. Where there is only one model, its place says nothing.
  [[nodiscard]] std::string spoken(const std::string& name) const {
    const std::size_t first = name.find('/');
    const std::size_t second = name.find('/', first + 1);
    std::string own = name.substr(second + 1);
    if (impl_.optimizers().size() == 1 && impl_.optimizers().front().models().size() == 1 &&
        name.starts_with(model_place(0, 0))) {
      return own;
    }
    return fmt::format("{} of optimizer {}'s model {}", own, name.substr(0, first),
                       name.substr(first + 1, second - first - 1));
  }

  void expect(const char* kind, const std::string& key, const std::string& prefix,
              const std::vector<std::int64_t>& shape, std::set<std::string>& expected) const {
    const auto entry = manifest_.entries.find(key);
    if (entry == manifest_.entries.end()) {
      refuse(fmt::format("it lacks the {} {}", kind, spoken(key.substr(prefix.size()))));
    }
    if (entry->second.shape != shape) {
      refuse(fmt::format("the {} {} has the shape [{}] in it, and [{}] here", kind, spoken(key.substr(prefix.size())),
                         fmt::join(entry->second.shape, ", "), fmt::join(shape, ", ")));
    }
    expected.insert(key);
  }

  /// An optimizer that the program steps takes nothing from a checkpoint, whatever that holds in its place.
  [[nodiscard]] bool is_of_external(const std::string& name) const {
    std::size_t number = 0;
    return std::ranges::any_of(impl_.optimizers(), [&](const ShardedOptimizer& sharded) {
      return name.starts_with(fmt::format("{}/", number++)) && sharded.is_external();
    });
  }

  void refuse_others(const char* kind, const std::string& prefix, const std::set<std::string>& expected) const {
    for (const std::string& key : reader_.keys(prefix)) {
      if (!expected.contains(key) && !is_of_external(key.substr(prefix.size()))) {
        refuse(
            fmt::format("it has the {} {}, which is absent or frozen here", kind, spoken(key.substr(prefix.size()))));
      }
    }
  }

  // Types that differ only in what they keep of the masters continue from each other.
  void check_optimizers() const {
    auto saved = manifest_.optimizers.begin();
    for (ShardedOptimizer& sharded : impl_.optimizers()) {
      const std::vector<OptimizerOptions>& groups = (saved++)->groups;
      if (sharded.is_external()) {
        continue;
      }
      if (const std::string& rule = sharded.groups().front().rule; groups.front().rule != rule) {
        throw InputError(fmt::format(
            "the checkpoint {} holds the state of the optimizer {}, and this run's is {}. Resume with {}, or start a "
            "new run from its weights.",
            reader_.folder().string(), groups.front().rule, rule, groups.front().rule));
      }
      if (groups.size() != sharded.groups().size()) {
        refuse(fmt::format("an optimizer has {} groups of parameters in it, and {} here", groups.size(),
                           sharded.groups().size()));
      }
      const StateType then = groups.front().state;
      const StateType now = sharded.groups().front().state;
      if (is_eight_bit(then) != is_eight_bit(now)) {
        throw InputError(
            fmt::format("the checkpoint {} holds {} optimizer state, and this run keeps {}. Resume with "
                        "--optimizer_state {}.",
                        reader_.folder().string(), name_of(then), name_of(now), name_of(then)));
      }
    }
  }

  void check_arrays() const {
    for (const auto& [key, number] : contents_.numbers) {
      if (!holds({.key = key, .dtype = at::kDouble, .shape = {1}})) {
        refuse("it does not hold " + key + " as this optimizer keeps it");
      }
    }
    for (const HeldBucket& held : contents_.buckets) {
      for (const HeldParameter& parameter : held.parameters) {
        for (const Array& array : parameter.arrays) {
          if (!holds(array) || !manifest_.steps.contains(parameter.arrays.front().key)) {
            refuse("it does not hold " + array.key + " as this optimizer keeps it");
          }
        }
      }
    }
  }

  [[nodiscard]] bool holds(const Array& array) const {
    const auto entry = manifest_.entries.find(array.key);
    return entry != manifest_.entries.end() && entry->second.dtype == array.dtype &&
           entry->second.shape == array.shape && std::ranges::all_of(entry->second.pieces, [&](const Piece& piece) {
             return array.origin || piece.begin * array.block % partition::kAlignment == 0;
           });
  }

  void ask_for_shard(const HeldBucket& held) {
    for (const HeldParameter& parameter : held.parameters) {
      parameter.member->steps = manifest_.steps.at(parameter.arrays.front().key);
      for (const Array& array : parameter.arrays) {
        requests_[array.key] = {array.entries_in(held.bucket->shard),
                                [&array](Range entries, const at::Tensor& values) { array.write(entries, values); }};
      }
    }
  }

  /// The tensor that delivery will fill, or an undefined one if the checkpoint has none of that shape.
  [[nodiscard]] at::Tensor ask_for(const std::string& key, at::IntArrayRef shape) {
    const auto entry = manifest_.entries.find(key);
    if (entry == manifest_.entries.end() || !shape.equals(entry->second.shape)) {
      return {};
    }
    at::Tensor values = at::empty(shape, entry->second.dtype);
    requests_[key] = Request::to_fill(values);
    return values;
  }

  // A rank gets its own buffers back on as many ranks as saved them, and otherwise rank 0's.
  [[nodiscard]] std::vector<std::pair<at::Tensor, at::Tensor>> ask_for_buffers(const Peers& peers) {
    const int rank = peers.size() == std::ssize(manifest_.shards) ? peers.rank() : 0;
    std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
    for (const auto& [name, tensor] : contents_.buffers) {
      const at::Tensor own = ask_for(buffers_prefix(rank) + name, tensor.sizes());
      buffers.emplace_back(tensor, own.defined() ? own : ask_for(buffers_prefix(0) + name, tensor.sizes()));
    }
    return buffers;
  }

  // The generator of a rank or a kind of device that did not take part stays as it is.
  [[nodiscard]] std::vector<std::pair<at::Generator, at::Tensor>> ask_for_generators() {
    std::vector<std::pair<at::Generator, at::Tensor>> generators;
    for (auto [key, generator] : contents_.generators) {
      const std::scoped_lock lock(generator.mutex());
      if (const at::Tensor state = ask_for(key, generator.get_state().sizes()); state.defined()) {
        generators.emplace_back(generator, state);
      }
    }
    return generators;
  }

  void load_settings() {
    auto saved = manifest_.optimizers.begin();
    for (ShardedOptimizer& sharded : impl_.optimizers()) {
      for (std::size_t index = 0; !sharded.is_external() && index < sharded.groups().size(); ++index) {
        OptimizerOptions& group = sharded.groups()[index];
        const OptimizerOptions live = std::exchange(group, saved->groups[index]);
        group.state = live.state;
        group.rule = live.rule;
      }
      sharded.hopeless_steps() = (saved++)->hopeless_steps;
    }
    if (manifest_.loss_scale && impl_.loss_scale().dynamic()) {
      impl_.loss_scale().restore(manifest_.loss_scale->value, manifest_.loss_scale->finite_in_a_row);
    }
  }

  const Reader& reader_;
  const Manifest& manifest_;
  EngineImpl& impl_;
  Contents contents_;
  std::map<std::string, Request> requests_;
};

} // namespace
} // namespace dt::runtime::checkpoint

namespace dt {

namespace checkpoint = runtime::checkpoint;

Checkpoint Checkpoint::open(Engine& engine, const std::filesystem::path& folder) {
  checkpoint::Peers peers(runtime::Access::impl(engine)->rank(), "opening a checkpoint");
  return Checkpoint(std::make_shared<const checkpoint::Reader>(peers, folder));
}

Checkpoint Checkpoint::open(const std::filesystem::path& folder) {
  checkpoint::Peers alone;
  return Checkpoint(std::make_shared<const checkpoint::Reader>(alone, folder));
}

int Checkpoint::world_size() const {
  return static_cast<int>(reader_->manifest().shards.size());
}

const NamedBytes& Checkpoint::shared() const {
  return reader_->shared();
}

const NamedBytes& Checkpoint::own(int rank) const {
  return reader_->own(rank);
}

Weights Checkpoint::weights(std::size_t optimizer, std::size_t model) const {
  const checkpoint::Manifest& manifest = reader_->manifest();
  if (optimizer >= manifest.optimizers.size() || model >= manifest.optimizers[optimizer].models) {
    throw InputError(fmt::format("the checkpoint {} has no model {} of an optimizer {}. Both count from 0.",
                                 reader_->folder().string(), model, optimizer));
  }
  Weights weights;
  const auto add = [&](const std::string& name, const std::string& key) {
    const checkpoint::Entry& entry = manifest.entries.at(key);
    weights.set(name, {entry.shape, entry.dtype, [reader = reader_, key] { return reader->read(key); },
                       reader_->folder().string()});
  };
  const std::string place = checkpoint::model_place(optimizer, model);
  const std::string parameters = checkpoint::kWeightsPrefix + place;
  for (const std::string& prefix : {parameters, checkpoint::buffers_prefix(0) + place}) {
    for (const std::string& key : reader_->keys(prefix)) {
      add(key.substr(prefix.size()), key);
    }
  }
  for (const auto& [alias, key] : manifest.aliases) {
    if (alias.starts_with(parameters)) {
      add(alias.substr(parameters.size()), key);
    }
  }
  return weights;
}

void Checkpoint::restore(Engine& engine) const {
  runtime::EngineImpl& impl = *runtime::Access::impl(engine);
  checkpoint::Restore restore(*reader_, impl);
  restore.check();
  impl.rank().memory.access([&] { restore.load(); });
}

} // namespace dt
