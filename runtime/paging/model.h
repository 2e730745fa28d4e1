#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "partition/placement.h"
#include "runtime/paging/model_inventory.h"
#include "runtime/paging/paged_storage.h"
#include "runtime/vocabulary.h"

namespace dt::runtime {

/// The buckets made from one call to manage() or prepare(), and their homes.
class Model {
 public:
  /// Collective, unless it is one rank's alone. Lays the parameters out and takes their memory, but leaves the tensors
  /// as they are. `frozen_before` is the sum of frozen_on_host() over the engine's other models.
  Model(const RankContext& rank, ModelInventory inventory, const partition::Placement& placement, int first_id,
        std::int64_t frozen_before);
  /// Leaves the parameters empty, and the buffers on the CPU. Nothing may be using the buckets.
  ~Model();
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  [[nodiscard]] bool alone() const { return alone_; }
  [[nodiscard]] std::deque<Bucket>& buckets() { return buckets_; }
  /// The group of each of a bucket's parameters; empty for a frozen one.
  [[nodiscard]] std::vector<std::size_t> groups_of(const Bucket& bucket) const;
  /// Bytes of this machine's memory that hold its frozen weights.
  [[nodiscard]] std::int64_t frozen_on_host() const { return frozen_on_host_; }

  /// Collective. Fills the homes, a tensor at a time, and puts `source` behind the parameters in place of their data.
  void load(PageSource& source);

 private:
  void lay_out(std::vector<Incoming> parameters, const partition::Placement& placement, int first_id);
  [[nodiscard]] const std::vector<Incoming>& given_for(const Bucket& bucket) const;
  void fill(Bucket& bucket, std::size_t parameter, const Incoming& incoming) const;
  [[nodiscard]] at::Tensor values_of(const Incoming& incoming) const;

  RankContext rank_;
  bool alone_;
  std::deque<Bucket> buckets_;
  /// Each bucket has an entry, with its parameters as they were given.
  std::vector<std::vector<Incoming>> incoming_;
  std::vector<Incoming> buffers_;
  std::int64_t frozen_on_host_ = 0;
};

} // namespace dt::runtime
