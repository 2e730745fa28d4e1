#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>

#include "offload/io_pool.h"
#include "runtime/bucket.h"
#include "runtime/paging/model_inventory.h"
#include "runtime/rank_context.h"

namespace dt::runtime {

/// Makes the files that a model came from the home of frozen buckets.
///
/// The files stay open, so they may be renamed, replaced or deleted. One that is changed in place makes every later
/// read throw InputError.
class ModelFiles {
 public:
  ModelFiles(const RankContext& rank, std::int64_t bucket_size) : rank_(rank), bucket_size_(bucket_size) {}

  /// Whether it is a run of a file. Any other StoredTensor might not give the same values twice, or on another thread.
  [[nodiscard]] static bool holds(const Incoming& parameter, bool hollow);
  /// The result may outlive this object, but not the bucket.
  [[nodiscard]] std::shared_ptr<const Backing> back(const Bucket& bucket, std::span<const Incoming> parameters);

 private:
  class File;
  class FileBacking;

  RankContext rank_;
  std::int64_t bucket_size_;
  std::shared_ptr<offload::IoPool> pool_;
  /// By the descriptor that their Weights have.
  std::map<int, std::shared_ptr<const File>> files_;
};

} // namespace dt::runtime
