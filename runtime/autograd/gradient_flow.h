#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>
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
///
/// Note [The end of backward]
/// Afterwards the ranks tell each other which parameters got a gradient, and which buckets got a late one. A rank waits
/// for the answer only if the program could notice it before the next meeting. The others go on, and conclude() the
/// backward before their next joint task, so that the late reductions still have one place in the order of all.
class GradientFlow {
 public:
  /// What this rank's graph foretells.
  struct Outlook {
    /// See gradient_schedule().
    std::unordered_map<const void*, std::uint64_t> schedule;
    /// Each bucket has its turn here, from 1, or 0 if it is not used. The last entry is 1 if the loss needs a gradient.
    std::vector<double> turns;
  };

  struct Pass {
    /// Autograd's backward starts from these, which are already multiplied by `loss_scale`.
    const std::vector<at::Tensor>& roots;
    /// This makes that backward.
    const std::function<void()>& run;
    double loss_scale = 1;
    /// Ranks that accumulate locally send their sums afterwards.
    bool complete = false;
    /// The program can see which parameters have a gradient.
    bool exposed = false;
  };

  GradientFlow(const RankContext& rank, partition::Reducer& reducer) : rank_(rank), reducer_(reducer) {}

  void add(TrainedBucket& trained);
  void remove(const TrainedBucket& trained);

  /// The parameter's data has been replaced, which may have given it another node in autograd's graphs.
  void retap(const TrainedBucket& trained, std::size_t parameter);

  [[nodiscard]] Outlook foresee(const std::vector<at::Tensor>& roots) const;
  /// Joint. The ranks must have met, and made each of the outlook's turns the largest of theirs.
  void backward(const Outlook& agreed, const Pass& pass);
  /// Does what is left of the last backward, if anything is. One rank may call it alone.
  void conclude();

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
  void plan(const Outlook& agreed);
  void arrive(Inbox& inbox, std::size_t parameter, at::Tensor gradient);
  void spill(std::int64_t bytes_kept);
  void submit(Inbox& inbox);
  void finish(bool exposed);
  void mark_touched();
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
  bool completes_ = false;
  std::deque<Inbox*> order_;
  std::optional<std::uint64_t> last_node_;
  std::int64_t held_on_device_ = 0;

  // See Note [The end of backward].
  bool awaits_conclusion_ = false;
  /// For each bucket, whether any rank has late gradients. Then for each parameter, whether any rank has a gradient.
  /// Last, whether any rank has gone on without waiting for this.
  std::vector<double> facts_;
  partition::Sequencer::Ticket sharing_facts_;
};

} // namespace dt::runtime
