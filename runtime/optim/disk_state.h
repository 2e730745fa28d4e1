#pragma once

#include <deque>
#include <memory>

#include "partition/placement.h"
#include "runtime/optim/optimizer_state.h"

namespace dt::runtime {

/// Keeps one optimizer's state, its weights, or both in a file under `nvme_path`. The update is the host tier's own: it
/// sees the state a window at a time, while the next windows are read and the last is written.
class DiskState {
 public:
  DiskState(const RankContext& rank, const partition::Placement& placement);

  /// It may outlive this object.
  [[nodiscard]] std::unique_ptr<StateTier> tier(const StateOptions& options) const;
  /// Call it once the tier has made all states, and before any is used. Takes their room in host memory and on the
  /// disk, or throws c10::OutOfMemoryError, and becomes the home of the trained buckets that have none.
  void take_room(std::deque<Bucket>& buckets) const;

 private:
  class Pipeline;
  std::shared_ptr<Pipeline> pipeline_;
};

} // namespace dt::runtime
