#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "partition/reducer.h"
#include "runtime/autograd/gradient_tap.h"
#include "runtime/optim/trained_bucket.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

/// Runs backward, and hands each bucket's gradients to the reducer as soon as they are complete.
///
/// Note [One order of reductions]
/// Before backward each rank reads from its graph which gradients will come and when, and the ranks agree on one order
/// of the buckets that any of them uses. Each then submits in that order, with zeros for what it lacks, so the rank
/// that is furthest behind can always go on. A gradient that the graph did not foretell gets a second reduction
/// afterwards. Timing decides none of this, so it cannot change a sum.
class GradientFlow {
 public:
  GradientFlow(const RankContext& rank, partition::Reducer& reducer) : rank_(rank), reducer_(reducer) {}

  void add(TrainedBucket& trained);
  void remove(const TrainedBucket& trained);

  /// The parameter's data has been replaced, which may have given it another node in autograd's graphs.
  void retap(const TrainedBucket& trained, std::size_t parameter);

  /// Collective. `run` makes autograd's backward from `roots`, which are already multiplied by `loss_scale`.
  void backward(const std::vector<at::Tensor>& roots, const std::function<void()>& run, double loss_scale);

 private:
  struct Inbox {
    explicit Inbox(TrainedBucket& bucket) : trained(bucket) {}

    TrainedBucket& trained;
    std::vector<std::unique_ptr<GradientTap>> taps;
    // The rest describes the backward in progress.
    /// For each parameter still to come, the node that delivers it.
    std::vector<std::optional<std::uint64_t>> due;
    std::size_t outstanding = 0;
    std::vector<partition::Gradient> held;
  };

  void tap(Inbox& inbox, std::size_t parameter);
  void plan(const std::vector<at::Tensor>& roots);
  void arrive(Inbox& inbox, std::size_t parameter, at::Tensor gradient);
  void spill();
  void submit(Inbox& inbox);
  void finish();
  void abandon();

  RankContext rank_;
  partition::Reducer& reducer_;
  /// Taps point at their inboxes, so those never move.
  std::list<Inbox> owned_inboxes_;
  std::vector<Inbox*> inboxes_;
  std::int64_t largest_bucket_bytes_ = 0;

  std::mutex mutex_; // Backward may run on several threads.
  bool running_ = false;
  std::int64_t backwards_ = 0;
  double loss_scale_ = 1;
  std::deque<Inbox*> order_;
  std::optional<std::uint64_t> last_node_;
  std::int64_t held_on_device_ = 0;
};

} // namespace dt::runtime
