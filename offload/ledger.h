#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/text.h"

namespace dt::offload {

enum class Tier : std::uint8_t { Device, Host, Disk };

/// What memory is held for. Reports and `plan.json` show these by name_of().
enum class Purpose : std::uint8_t {
  Activations,
  CachedWeights,
  DiskBuffers,
  Fragmentation,
  FrozenWeights,
  Gradients,
  OptimizerState,
  PagedWeights,
  TrainedWeights,
  TransferBuffers,
  WaitingGradients,
  WeightsBeingLoaded,
  WeightsBeingSaved,
  WrittenWeights
};
[[nodiscard]] const char* name_of(Purpose purpose);

using Holdings = std::map<Purpose, std::int64_t>;
[[nodiscard]] std::map<std::string, std::int64_t> by_name(const Holdings& holdings);
/// The sum of those holdings that have one of these purposes, or of all if none is named.
[[nodiscard]] std::int64_t total(const Holdings& holdings, std::initializer_list<Purpose> purposes = {});

/// What is held on each tier, by purpose. It feeds both the memory report and the out-of-memory message. Thread-safe.
class Ledger {
 public:
  /// Bytes stay on the ledger until the last copy of their entry is gone. An entry may outlive its ledger.
  using Entry = std::shared_ptr<void>;

  struct Peak {
    std::int64_t total = 0;
    /// These are the holdings at the moment of the peak.
    Holdings holdings;
  };
  /// Bytes that have moved between the disk and the engine's buffers since the ledger was made.
  struct Traffic {
    std::int64_t read = 0;
    std::int64_t written = 0;
  };

  [[nodiscard]] Entry add(Tier tier, Purpose purpose, std::int64_t bytes);

  [[nodiscard]] Holdings holdings(Tier tier) const;
  [[nodiscard]] std::int64_t total(Tier tier) const;
  /// The holdings, largest first, as in "optimizer state 14.4 GiB, gradients 2.4 GiB".
  [[nodiscard]] std::string describe(Tier tier) const;

  /// The most that the tier has held since the last call.
  [[nodiscard]] Peak take_peak(Tier tier);

  void count(Traffic traffic);
  [[nodiscard]] Traffic traffic() const;

 private:
  struct Page {
    Peak now;
    Peak most;
  };
  struct Book {
    std::mutex mutex;
    std::array<Page, 3> tiers;
    Traffic traffic;
  };
  std::shared_ptr<Book> book_ = std::make_shared<Book>();
};

} // namespace dt::offload
