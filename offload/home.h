#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "dt/weights.h"
#include "offload/codec.h"
#include "offload/memory.h"
#include "offload/timeline.h"

namespace dt::offload {

class DirectFile;

/// Where one rank's shard of a bucket lives while no operator needs it. The shard is a flat run in the bucket's
/// StoredFormat, and ranges count from its start.
///
/// A home needs only read() and write(). It is then treated like a disk: it is read ahead into pinned memory, and
/// uploaded from there. A home that the device can copy from says so by tier() and fetch().
class Home {
 public:
  Home() = default;
  virtual ~Home() = default;
  Home(const Home&) = delete;
  Home& operator=(const Home&) = delete;

  /// Fills a flat CPU tensor of the stored type. Any thread may call it.
  virtual void read(Range range, const at::Tensor& into) const = 0;
  /// Stores flat CPU `values` of any type. Nothing may be using the home. Trained weights are written by their
  /// optimizer's state instead, so only homes that can hold frozen weights define this.
  virtual void write(Range range, const at::Tensor& values);
  /// Whether the home has the model's weights from the start, so that nothing is loaded into it.
  [[nodiscard]] virtual bool is_prefilled() const { return false; }
  /// A home that must not be written returns a copy that may be, which then takes its place.
  [[nodiscard]] virtual std::shared_ptr<Home> writable_copy() const { return nullptr; }

  [[nodiscard]] virtual Tier tier() const { return Tier::Disk; }
  /// The shard, where an optimizer or a codec can work on it. It is undefined on Tier::Disk.
  [[nodiscard]] virtual at::Tensor memory() const { return {}; }
  /// Starts to copy the shard to `into` on the device, on the current stream, which is that of lane(). `version` grows
  /// whenever the shard changes. It is not called on Tier::Disk.
  virtual void fetch(const at::Tensor& /*into*/, std::int64_t /*version*/) {}
  [[nodiscard]] virtual Lane lane() const { return Lane::Upload; }

  /// A place that the whole bucket keeps on the device. A bucket without one is paged.
  [[nodiscard]] virtual at::Tensor place() const { return {}; }
  /// Collective. Fills the other ranks' shards of `whole`, once this rank's has been fetched into it.
  virtual void all_gather(comm::Communicator& communicator, const at::Tensor& whole) { communicator.all_gather(whole); }
  /// Where this rank takes part in an all-gather that only others want. If it is undefined, a spare buffer serves.
  [[nodiscard]] virtual at::Tensor place_for_peers() const { return {}; }
};

/// What the homes of one model share. Each member is made by the first home that needs it.
struct HomeResources {
  Memory& memory;
  comm::World& world;
  std::int64_t bucket_size = 0;
  /// The elements of the model's largest shard that is rounded from masters.
  std::int64_t largest_rounded = 0;

  at::Tensor rounding_scratch;
  /// By the descriptor under which the model's Weights have them open.
  std::map<int, std::shared_ptr<const DirectFile>> files;
};

/// What placement has decided for one bucket.
struct HomeRequest {
  /// Host memory that the ranks of one machine map together. It has room for the whole bucket.
  struct Shared {
    const SharedFile* file = nullptr;
    std::int64_t offset = 0;
  };

  HomeResources& resources;
  Purpose purpose = Purpose::FrozenWeights;
  /// It outlives the home.
  const StoredFormat& format;
  Range shard;
  Tier tier = Tier::Host;
  /// The whole bucket is to keep a place on the device.
  bool resident = false;
  /// The shard is updated on the host, and the device is to keep a copy.
  bool mirrored = false;
  /// The optimizer keeps fp32 masters on the device, and the weights need no other memory.
  bool from_masters = false;
  /// On Tier::Disk, reads go through the system's page cache, which a machine's ranks share.
  bool page_cached = false;
  std::optional<Shared> shared;
  /// For each tensor of the format, where its values come from, if that is known for all.
  std::vector<StoredTensor> sources;

  /// Allocates `elements` of pinned memory, or maps the whole bucket if the memory is shared.
  [[nodiscard]] at::Tensor host_memory(std::int64_t elements) const;
};

/// Makes a home, or returns null for a request that is not for its kind. Each file of homes/ has one.
using HomeKind = std::shared_ptr<Home> (*)(const HomeRequest& request);
std::shared_ptr<Home> file_home(const HomeRequest& request);
std::shared_ptr<Home> in_place_home(const HomeRequest& request);
std::shared_ptr<Home> masters_home(const HomeRequest& request);
std::shared_ptr<Home> memory_home(const HomeRequest& request);

/// The kinds, in the order in which make_home() asks them.
[[nodiscard]] std::vector<HomeKind>& home_kinds();
[[nodiscard]] std::shared_ptr<Home> make_home(const HomeRequest& request);

/// Whether a file can be the tensor's home. Any other StoredTensor might not give the same values twice, or on another
/// thread. One that is known by its shape alone, as in a dry run, is taken to be in a file.
[[nodiscard]] bool is_in_file(const StoredTensor& tensor);

/// Sets `weights` to what fp32 `masters` stand for, rounded as the host's kernels round. `scratch` is like `masters`.
void round_masters(const at::Tensor& weights, const at::Tensor& masters, const at::Tensor& scratch);
[[nodiscard]] at::Tensor rounded_masters(const at::Tensor& masters, at::ScalarType dtype);

} // namespace dt::offload
