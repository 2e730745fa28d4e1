#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "comm/world.h"
#include "runtime/vocabulary.h"

namespace dt::runtime::checkpoint {

/// The ranks that work on one checkpoint. They talk apart from the engine's collectives, so that neither a slow disk
/// holds up a gather, nor a busy training thread the end of a save. One thread at a time uses it.
class Peers {
 public:
  /// This process alone, even if it is a rank of a job.
  Peers() = default;
  /// Collective.
  Peers(const RankContext& rank, const char* purpose) {
    rank.sequencer.together(purpose);
    world_ = std::make_unique<comm::World>();
  }

  [[nodiscard]] int rank() const { return world_ ? world_->rank() : 0; }
  [[nodiscard]] int size() const { return world_ ? world_->size() : 1; }

  /// Each rank's text, by rank.
  [[nodiscard]] std::vector<std::string> gather(const std::string& text) {
    return world_ ? world_->all_gather_text(text) : std::vector{text};
  }
  void broadcast(void* data, std::size_t bytes, int root) {
    if (world_) {
      world_->broadcast({static_cast<std::byte*>(data), bytes}, root);
    }
  }
  void barrier() {
    if (world_) {
      world_->barrier();
    }
  }

 private:
  std::unique_ptr<comm::World> world_;
};

} // namespace dt::runtime::checkpoint
