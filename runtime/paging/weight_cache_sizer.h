#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "runtime/paging/pager.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

/// Decides how much of the device keeps paged weights between their uses. A plan says so for each phase of a run.
/// Without one, training first runs with the least, and is measured from one backward to the end of the next step, so
/// that a whole step counts. The cache is then what that left of the budget.
class WeightCacheSizer {
 public:
  /// `cap` limits that cache.
  WeightCacheSizer(const RankContext& rank, Pager& pager, std::optional<std::int64_t> cap)
      : rank_(rank), pager_(pager), cap_(cap) {}

  /// Bytes of cache, by the name of the phase. A phase that is not named has none.
  using Caches = std::map<std::string, std::int64_t, std::less<>>;
  /// Is told of each call of enter(), before the cache changes.
  using Observer = std::function<void(const std::string& phase, double times)>;

  void follow(Caches caches, Observer observer = {});
  void enter(const std::string& phase, double times);
  /// Gives up part of this phase's cache for good. False if there is none.
  [[nodiscard]] bool make_room();

  /// Frees the cache for an allocation that has no room. What comes back later leaves more room than it did.
  [[nodiscard]] offload::Answer give_way(bool in_backward);
  /// A model of this rank's own has come or gone, which as a rule leaves the cache as it is.
  void after_lone_change();

  /// Gives the cache back, until the end of another step.
  void shrink();
  /// The models have changed, so a whole step must be measured again.
  void forget() { step_peak_.reset(); }
  /// After shrink(), takes the cache that a plan gives this phase.
  void refit();
  void before_backward();
  /// Collective, since one rank may have shrunk alone.
  void after_step();

  /// The most that the process has held on the device since the last call.
  [[nodiscard]] std::optional<std::int64_t> take_peak();

 private:
  enum class State : std::uint8_t { Shrunk, Measuring, Grown };

  void sample();
  void grow(std::int64_t bytes);

  RankContext rank_;
  Pager& pager_;
  std::optional<std::int64_t> cap_;
  std::optional<Caches> planned_;
  Observer observer_;
  std::string phase_;
  State state_ = State::Shrunk;
  std::int64_t measured_peak_ = 0;
  int measured_steps_ = 0;
  /// The cache has had to give way, so the earlier steps no longer show what one needs.
  bool needs_whole_step_ = false;
  /// The most that whole steps have needed.
  std::optional<std::int64_t> step_peak_;
  /// What that leaves; negative while it is not known.
  std::int64_t room_ = 0;
  std::optional<std::int64_t> unreported_peak_;
};

} // namespace dt::runtime
