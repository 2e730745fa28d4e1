#pragma once

#include <cstddef>
#include <filesystem>
#include <future>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dt/engine.h"
#include "dt/errors.h"
#include "dt/weights.h"

namespace dt {

namespace runtime::checkpoint {
class Reader;
} // namespace runtime::checkpoint

/// The caller's own state, such as a step or a schedule. Names are UTF-8; values are any bytes.
using NamedBytes = std::map<std::string, std::string>;

struct CheckpointOptions {
  /// What is the same on all ranks. Rank 0's is saved.
  NamedBytes shared;
  /// What is this rank's alone.
  NamedBytes own;
  /// Older checkpoints to remove once this one is complete. A folder that holds no checkpoint is left alone.
  std::vector<std::filesystem::path> replaces;
  /// This rank only joins a save that another asked for earlier. What it has written to weights since the last backward
  /// stays out of the checkpoint, and stays its own until the next.
  bool joins = false;
};

/// A checkpoint that is being written. It completes by itself, whatever the ranks do meanwhile.
class PendingCheckpoint {
 public:
  PendingCheckpoint(PendingCheckpoint&&) noexcept = default;
  /// Waits first, as the destructor does.
  PendingCheckpoint& operator=(PendingCheckpoint&& other) noexcept;
  /// Waits, and prints a failure that wait() has not reported.
  ~PendingCheckpoint();

  /// Whether wait() would return at once on this rank.
  [[nodiscard]] bool ready() const;
  /// Returns once the checkpoint is on the disk under its name. If any rank could not write it, as on a full disk,
  /// the first call throws std::runtime_error on every rank; earlier checkpoints are then as they were.
  void wait();

 private:
  friend PendingCheckpoint save_checkpoint(Engine&, const std::filesystem::path&, const CheckpointOptions&);
  explicit PendingCheckpoint(std::future<void> outcome) : outcome_(std::move(outcome)) {}

  std::future<void> outcome_;
};

/// Collective. Starts to save all of the engine's optimizers as they are now: the trained weights, AdamW's state and
/// settings, and their models' buffers, with the loss scale and the default random generators. Frozen parameters, and
/// gradients gathered since the last step, are left out.
///
/// Training may go on meanwhile. Nothing large is copied: a change to a weight waits until that weight is written. In
/// a folder that exists, an earlier checkpoint is replaced in one step, and other files stay.
[[nodiscard]] PendingCheckpoint save_checkpoint(Engine& engine, const std::filesystem::path& folder,
                                                const CheckpointOptions& options = {});

/// A checkpoint's file is missing, or is not as it was written. An older checkpoint may still be sound.
class DamagedCheckpoint : public InputError {
 public:
  using InputError::InputError;
};

/// A checkpoint whose every byte has been checked. Copies are cheap.
class Checkpoint {
 public:
  /// Collective. The ranks share out the checking, and each file need only be on one of their machines. Throws
  /// DamagedCheckpoint on all ranks alike.
  [[nodiscard]] static Checkpoint open(Engine& engine, const std::filesystem::path& folder);
  /// The same for one process alone, which must see all of the files.
  [[nodiscard]] static Checkpoint open(const std::filesystem::path& folder);

  /// How many ranks saved it.
  [[nodiscard]] int world_size() const;
  [[nodiscard]] const NamedBytes& shared() const;
  /// What the rank of that number saved as its own; nothing if there was none.
  [[nodiscard]] const NamedBytes& own(int rank) const;

  /// A model's trained parameters in fp32, and its buffers, each read on demand. Optimizers count in the order in which
  /// Engine::prepare made them, and models in the order in which it was given them.
  [[nodiscard]] Weights weights(std::size_t optimizer = 0, std::size_t model = 0) const;

  /// Collective. Puts back what was saved, on any number of ranks and with any Config. The engine must have prepared
  /// the same models in the same order: otherwise nothing changes, and an InputError names the difference.
  void restore(Engine& engine) const;

 private:
  explicit Checkpoint(std::shared_ptr<const runtime::checkpoint::Reader> reader) : reader_(std::move(reader)) {}

  std::shared_ptr<const runtime::checkpoint::Reader> reader_;
};

} // namespace dt
