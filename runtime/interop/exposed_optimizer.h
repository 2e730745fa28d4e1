#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "dt/interop.h"
#include "runtime/autograd/gradient_flow.h"
#include "runtime/autograd/loss_scale.h"
#include "runtime/optim/sharded_optimizer.h"

namespace dt::runtime {

/// Shows an optimizer's gradients in `.grad()` and its state as paged tensors, and follows what a program does to them.
///
/// Nothing watches `.grad()`. Whenever the ranks settle their writes, each looks at what its parameters hold there: the
/// engine's tensor, nothing, or a tensor of the program's own. So a loop that only ever clears them pays for one look.
class ExposedOptimizer {
 public:
  /// The parts of the engine that it works with.
  struct Parts {
    RankContext rank;
    partition::WeightFetcher& fetcher;
    partition::Reducer& reducer;
    Pager& pager;
    WriteSet& writes;
    GradientFlow& flow;
    const LossScale& loss_scale;
  };

  ExposedOptimizer(const Parts& parts, ShardedOptimizer& optimizer);
  /// Leaves the paged gradients and state empty.
  ~ExposedOptimizer();
  ExposedOptimizer(const ExposedOptimizer&) = delete;
  ExposedOptimizer& operator=(const ExposedOptimizer&) = delete;

  [[nodiscard]] ShardedOptimizer& optimizer() const { return optimizer_; }

  /// Offers the gradients that the program has assigned, and appends for each parameter whether this rank has cleared
  /// its gradient. A rank that `holds_back` has done nothing yet.
  void look(std::vector<double>& cleared, bool holds_back);
  /// Joint. Takes the largest of the ranks' entries, and returns the end of its own.
  const double* clear(const double* cleared);

  /// Autograd must find `.grad()` empty, or it would add to the tensor there.
  void before_backward();
  void after_backward();
  /// Scales what the program has assigned to these parameters as the engine has scaled their gradients.
  void after_clipping(const std::function<bool(const Parameter&)>& is_clipped, double factor);
  /// Sets the next update up.
  void choose(std::vector<OptimizerOptions> groups, const std::vector<interop::Stepping>& parameters);

  [[nodiscard]] std::map<std::string, at::Tensor> state_of(const at::Tensor& parameter);
  [[nodiscard]] std::int64_t steps_of(const at::Tensor& parameter);
  void assign(const at::Tensor& parameter, const at::Tensor& values);

 private:
  class GradientSlot;
  class StateSlot;

  /// A slot, and the storage through which the program sees it, if there is one.
  struct Shown {
    std::shared_ptr<Slot> slot;
    c10::intrusive_ptr<PagedStorage> storage;
  };
  struct Entry {
    TrainedBucket& trained;
    std::size_t index;
    Shown gradient;
    std::vector<Shown> state;
    /// The program has filled the gradient with zeros since the ranks last settled.
    bool zeroed = false;
    /// What `.grad()` held when backward began.
    at::Tensor set_aside;

    [[nodiscard]] Parameter& parameter() const { return trained.bucket.parameters[index]; }
    [[nodiscard]] TrainedBucket::Member& member() const { return trained.members[index]; }
    [[nodiscard]] at::Tensor& grad() const { return parameter().tensor.mutable_grad(); }
    /// A parameter whose data the program has replaced is an ordinary tensor, and so is its gradient.
    [[nodiscard]] bool is_attached() const { return PagedStorage::of(parameter().tensor) == &storage_of(parameter()); }
    [[nodiscard]] bool is_own(const at::Tensor& tensor) const;
  };

  [[nodiscard]] Entry& entry_of(const at::Tensor& parameter);
  /// Returns a new tensor over the slot. A tensor that the program still has of it keeps its values.
  [[nodiscard]] at::Tensor show(Shown& shown, at::IntArrayRef sizes) const;
  void retire(Shown& shown) const;
  /// Makes the bucket's gradient exist at home, unclipped, so that parts of it can be written.
  void open_gradient(TrainedBucket& trained) const;
  void refuse_during_backward(const char* what) const;

  Parts parts_;
  ShardedOptimizer& optimizer_;
  std::deque<Entry> entries_;
  std::unordered_map<const c10::TensorImpl*, Entry*> by_parameter_;
  bool in_backward_ = false;
};

} // namespace dt::runtime
