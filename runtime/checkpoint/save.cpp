#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <iostream>
#include <random>
#include <stdexcept>
#include <utility>

#include "base/files.h"
#include "base/safetensors.h"
#include "dt/checkpoint.h"
#include "runtime/access.h"
#include "runtime/checkpoint/contents.h"
#include "runtime/checkpoint/manifest.h"
#include "runtime/checkpoint/peers.h"
#include "runtime/checkpoint/staging.h"

namespace dt::runtime::checkpoint {
namespace {

namespace fs = std::filesystem;

/// One piece at a time is in memory: 8 MiB of fp32.
constexpr std::int64_t kPieceWeights = std::int64_t{1} << 21;

std::string fresh_token() {
  std::random_device source;
  return fmt::format("{:08x}{:04x}", source(), source() & 0xffff);
}

/// Why the action failed, or nothing.
template <typename Action>
std::string attempt(const Action& action) {
  try {
    action();
    return {};
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  }
}

/// One rank's part in one checkpoint. It is made on the training thread, and run on a thread of its own.
class Save {
 public:
  Save(EngineImpl& impl, const fs::path& folder, const CheckpointOptions& options)
      : device_(impl.rank().device),
        peers_(impl.rank(), "saving a checkpoint"),
        token_(peers_.gather(fresh_token()).front()),
        staging_(folder, token_) {
    for (const fs::path& old : options.replaces) {
      replaced_.push_back(fs::absolute(old));
    }
    const Contents contents(impl);
    // The last update on the host must have ended here: once the next one has closed a gate, nobody can tell. One on
    // the device may go on, since each read of its state waits for it.
    impl.rank().worker.finish_all();
    for (const HeldBucket& held : contents.buckets) {
      static_cast<void>(held.bucket->gate.pass());
    }

    for (const HeldBucket& held : contents.buckets) {
      add_bucket(held);
    }
    add_buffers(contents.buffers, impl);
    for (auto [key, generator] : contents.generators) {
      const std::scoped_lock lock(generator.mutex());
      add_copy(key, generator.get_state());
    }
    add_bytes(own_prefix(peers_.rank()), options.own);
    if (peers_.rank() == 0) {
      add_bytes(kSharedPrefix, options.shared);
      add_settings(impl, contents);
    }
    failure_ = attempt([&] { staging_.create(); });
    peers_.barrier(); // No caller makes the folder before every rank has looked whether it exists.
    for (ShardedOptimizer& sharded : impl.optimizers()) {
      sharded.saving() = ended_;
    }
  }

  void run() {
    std::string part;
    agree(failure_);
    const std::string failure = attempt([&] {
      write_shard();
      part = to_json(part_);
    });
    release_before(readings_.size());
    agree(failure);
    const std::vector<std::string> parts = peers_.gather(part);
    agree(attempt([&] {
      if (staging_.is_keeper()) {
        staging_.complete(seal(to_json(merge(parts))), peers_.size());
      }
    }));
    agree(attempt([&] { staging_.publish(); }));
    staging_.settle(replaced_);
    peers_.barrier();
  }

 private:
  struct Source {
    std::string key;
    /// The source fills this one of its entry's pieces.
    std::size_t place = 0;
    std::function<at::Tensor()> read;
  };
  /// A bucket's next change waits for the promise, which holds until the sources before `end` are read.
  struct Reading {
    std::size_t end = 0;
    std::promise<void> done;
  };

  void add_piece(const std::string& key, Range entries, std::function<at::Tensor()> read) {
    std::vector<Piece>& pieces = part_.entries.at(key).pieces;
    sources_.push_back({key, pieces.size(), std::move(read)});
    pieces.push_back({static_cast<std::size_t>(peers_.rank()), entries.begin, entries.size()});
  }

  // Where every rank has the whole bucket, each still writes only a shard.
  void add_bucket(const HeldBucket& held) {
    Bucket& bucket = *held.bucket;
    const Range own =
        bucket.is_sharded() ? bucket.shard : partition::shard_of(bucket.numel, peers_.rank(), peers_.size());
    for (const HeldParameter& parameter : held.parameters) {
      for (const Array& array : parameter.arrays) {
        const Range range = own.intersect(array.parameter);
        if (!range.empty() || peers_.rank() == 0) {
          part_.entries[array.key] = {array.dtype, array.shape};
        }
        for (std::int64_t begin = range.begin; begin < range.end; begin += kPieceWeights) {
          const Range entries = array.entries_from(range.intersect({begin, begin + kPieceWeights}));
          if (!entries.empty()) {
            add_piece(array.key, entries, [array, entries] { return array.read(entries); });
          }
        }
      }
    }
    readings_.push_back({.end = sources_.size()});
    bucket.saved = readings_.back().done.get_future();
  }

  /// Takes a CPU tensor that nothing else changes.
  void add_copy(const std::string& key, const at::Tensor& copy) {
    part_.entries[key] = {copy.scalar_type(), copy.sizes().vec()};
    if (copy.numel() > 0) {
      add_piece(key, {0, copy.numel()}, [copy] { return copy.view({-1}); });
    }
  }

  // Forward changes buffers, so they are copied now. They may differ between ranks, as running statistics do.
  void add_buffers(const std::vector<NamedTensor>& buffers, EngineImpl& impl) {
    std::vector<at::Tensor> copies;
    std::string checksums;
    for (const NamedTensor& buffer : buffers) {
      checksums += checksum_of(copies.emplace_back(impl.values(buffer.tensor, buffer.tensor.scalar_type())));
    }
    const std::vector<std::string> all = peers_.gather(checksum_of(checksums));
    if (peers_.rank() == 0 || all[peers_.rank()] != all.front()) {
      for (std::size_t index = 0; index < buffers.size(); ++index) {
        add_copy(buffers_prefix(peers_.rank()) + buffers[index].name, copies[index]);
      }
    }
  }

  void add_bytes(const std::string& prefix, NamedBytes named) {
    for (auto& [name, bytes] : named) {
      add_copy(prefix + name, at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone());
    }
  }

  void add_settings(EngineImpl& impl, const Contents& contents) {
    for (ShardedOptimizer& sharded : impl.optimizers()) {
      part_.optimizers.push_back({sharded.groups(), sharded.models().size(), sharded.hopeless_steps()});
    }
    for (const HeldBucket& held : contents.buckets) {
      for (const HeldParameter& parameter : held.parameters) {
        part_.steps[parameter.arrays.front().key] = parameter.member->steps;
      }
    }
    for (const auto& [key, number] : contents.numbers) {
      add_copy(key, at::from_blob(number, {1}, at::kDouble).clone());
    }
    part_.aliases = contents.aliases;
    if (const LossScale& scale = impl.loss_scale(); scale.dynamic()) {
      part_.loss_scale = {scale.value(), scale.finite_in_a_row()};
    }
  }

  void release_before(std::size_t reading) {
    for (; released_ < reading; ++released_) {
      readings_[released_].done.set_value();
    }
  }

  void release_read(std::size_t sources_read) {
    const auto unread = std::ranges::upper_bound(readings_, sources_read, {}, &Reading::end);
    release_before(unread - readings_.begin());
  }

  [[nodiscard]] safetensors::NamedTensor describe(std::size_t index) {
    const Source& source = sources_[index];
    Entry& entry = part_.entries.at(source.key);
    Piece& piece = entry.pieces[source.place];
    // safetensors lacks most complex types, so those go as bytes.
    const at::ScalarType stored = c10::isComplexType(entry.dtype) ? at::kByte : entry.dtype;
    const auto widening = static_cast<std::int64_t>(c10::elementSize(entry.dtype) / c10::elementSize(stored));
    const auto read = [this, index, &piece, stored] {
      at::Tensor values = sources_[index].read().contiguous().view(stored);
      release_read(index + 1);
      piece.checksum = checksum_of(values);
      return values;
    };
    return {piece_name(source.key, piece), {{piece.count * widening}, stored, read}};
  }

  void write_shard() {
    device_.make_current();
    const c10::StreamGuard off_the_models_stream(device_.download());
    release_read(0);
    std::vector<safetensors::NamedTensor> tensors;
    std::int64_t data_bytes = 0;
    for (std::size_t index = 0; index < sources_.size(); ++index) {
      data_bytes += safetensors::bytes_of(tensors.emplace_back(describe(index)).second);
    }
    const std::string name = shard_name(token_, peers_.rank());
    OutputFile output(staging_.path() / name);
    safetensors::write(output, tensors, {});
    output.close();
    output.publish();
    const InputFile written(staging_.path() / name);
    const std::int64_t header_bytes = written.size() - data_bytes;
    part_.shards.push_back({name, written.size(), header_bytes, checksum_of(written.read(0, header_bytes))});
  }

  /// Collective. If any rank has failed, cleans up and throws the same on all.
  void agree(const std::string& failure) {
    const std::vector<std::string> all = peers_.gather(failure);
    const auto first = std::ranges::find_if_not(all, &std::string::empty);
    if (first == all.end()) {
      return;
    }
    release_before(readings_.size());
    staging_.discard();
    peers_.barrier();
    throw std::runtime_error(fmt::format(
        "the checkpoint {} was not saved{}: {}. Earlier checkpoints are untouched. Free some space, or "
        "save to another disk.",
        staging_.folder().string(), all.size() > 1 ? fmt::format(" by rank {}", first - all.begin()) : "", *first));
  }

  // This member is first, so that it goes last. A promise that is dropped ends the waits for it, as one that is kept
  // does.
  std::promise<void> end_;
  std::shared_future<void> ended_ = end_.get_future();
  const offload::Device& device_; // The engine's optimizers wait for `ended_` before they, and then it, go.
  Peers peers_;
  std::string token_;
  Staging staging_;
  std::vector<fs::path> replaced_;
  std::string failure_;
  Manifest part_;
  std::vector<Source> sources_;
  std::deque<Reading> readings_;
  std::size_t released_ = 0;
};

} // namespace
} // namespace dt::runtime::checkpoint

namespace dt {

PendingCheckpoint save_checkpoint(Engine& engine, const std::filesystem::path& folder,
                                  const CheckpointOptions& options) {
  runtime::EngineImpl& impl = *runtime::Access::impl(engine);
  if (impl.optimizers().empty()) {
    throw InputError("save_checkpoint has nothing to save. Call Engine::prepare first.");
  }
  if (folder.empty()) {
    throw InputError("save_checkpoint was given an empty path. Name a folder.");
  }
  std::future<void> outcome;
  impl.rank().memory.access([&] {
    for (runtime::ShardedOptimizer& sharded : impl.optimizers()) {
      sharded.check_groups();
      sharded.check_weights();
      sharded.await_saved();
    }
    impl.settle_writes("saving a checkpoint", /*holds_back=*/options.joins);
    auto save = std::make_unique<runtime::checkpoint::Save>(impl, folder, options);
    outcome = std::async(std::launch::async, [own = std::move(save)]() mutable { std::exchange(own, nullptr)->run(); });
  });
  return PendingCheckpoint(std::move(outcome));
}

PendingCheckpoint& PendingCheckpoint::operator=(PendingCheckpoint&& other) noexcept {
  const PendingCheckpoint earlier(std::exchange(outcome_, std::move(other.outcome_)));
  return *this;
}

PendingCheckpoint::~PendingCheckpoint() {
  if (const std::string failure = runtime::checkpoint::attempt([&] { wait(); }); !failure.empty()) {
    std::cerr << fmt::format("dt: {}\n", failure);
  }
}

bool PendingCheckpoint::ready() const {
  return !outcome_.valid() || outcome_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void PendingCheckpoint::wait() {
  if (outcome_.valid()) {
    outcome_.get();
  }
}

} // namespace dt
