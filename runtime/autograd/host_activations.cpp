#include "runtime/autograd/host_activations.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <limits>
#include <mutex>
#include <optional>
#include <utility>

#include "offload/shortage.h"
#include "partition/layout.h"
#include "runtime/paging/paged_storage.h"

// Device memory here is LibTorch's, and belongs to the stream that computes. A copy on another stream waits for that
// stream before it starts, and that stream waits for the copy before the memory is freed. An input goes down while its
// own call computes, and comes up while the call after it is in backward.

namespace dt::runtime {
namespace {

using offload::Fence;

/// Host memory is taken in chunks, which inputs fill end to end, so that inputs of any size can use it again.
constexpr std::int64_t kChunk = std::int64_t{16} << 20;
/// A smaller input stays on the device.
constexpr std::int64_t kLeastBytes = std::int64_t{16} << 10;
/// An input comes back at the same distance from a multiple of this, since cuBLAS picks its kernels by alignment.
constexpr std::int64_t kAlignment = 256;

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

at::Tensor view_of(const c10::Storage& storage, at::ScalarType dtype, std::int64_t offset, at::IntArrayRef sizes,
                   at::IntArrayRef strides) {
  return at::empty({0}, at::TensorOptions(storage.device()).dtype(dtype)).set_(storage, offset, sizes, strides);
}

/// The bytes of its storage that a tensor spans. They travel whole, so that its strides stay as they are.
partition::Range span_of(const at::Tensor& tensor) {
  std::int64_t last = tensor.storage_offset();
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return {tensor.storage_offset() * tensor.element_size() / kAlignment * kAlignment,
          (last + 1) * tensor.element_size()};
}

/// A run of device bytes as it was at one version, and its copy on the host.
struct Parcel {
  struct Piece {
    std::shared_ptr<at::Tensor> chunk;
    at::Tensor bytes;
  };
  using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

  Parcel(const at::Tensor& input, partition::Range bytes)
      : source(input.storage().getWeakStorageImpl()),
        span(bytes),
        counter(input.unsafeGetTensorImpl()->version_counter()),
        version(counter.current_version()) {}

  [[nodiscard]] bool unchanged() const { return counter.current_version() == version; }

  WeakStorage source;
  partition::Range span;
  c10::VariableVersion counter;
  std::uint32_t version;
  std::vector<Piece> pieces;
  Fence downloaded;
  /// The span alone, where it has been brought back.
  WeakStorage returned{c10::intrusive_ptr<c10::StorageImpl>()};
  Fence uploaded;
};

class Stowed;

} // namespace

struct HostActivations::Shelf : std::enable_shared_from_this<Shelf> {
  explicit Shelf(const RankContext& owner)
      : rank(owner),
        returning(c10::impl::VirtualGuardImpl(owner.device.id().type()).getStreamFromGlobalPool(owner.device.id())) {}

  ~Shelf() {
    try {
      Fence(returning).await();       // A backward after the engine's end may still be reading the chunks.
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): a failed device has nothing left to wait for.
    }
  }

  Shelf(const Shelf&) = delete;
  Shelf& operator=(const Shelf&) = delete;

  /// Returns a piece of pinned memory with at most that many bytes.
  Parcel::Piece take(std::int64_t bytes) {
    std::shared_ptr<at::Tensor> chunk = open_chunk.lock();
    if (!chunk || filled == kChunk) {
      if (free_chunks.empty()) {
        free_chunks.push_back(rank->memory.on_host(Purpose::Activations, kChunk, at::kByte, offload::Pinned::IfRoom));
      }
      chunk = {new at::Tensor(std::move(free_chunks.back())), [shelf = shared_from_this()](at::Tensor* used) mutable {
                 const std::unique_ptr<at::Tensor> owned(used);
                 const auto home = std::move(shelf); // The deleter itself lives as long as `open_chunk` does.
                 const std::scoped_lock lock(home->mutex);
                 home->free_chunks.push_back(std::move(*owned));
               }};
      free_chunks.pop_back();
      open_chunk = chunk;
      filled = 0;
    }
    const at::Tensor part = chunk->narrow(0, filled, std::min(bytes, kChunk - filled));
    filled = (filled + part.numel() + kAlignment - 1) / kAlignment * kAlignment;
    return {chunk, part};
  }

  std::shared_ptr<Parcel> send(const at::Tensor& input) {
    const partition::Range span = span_of(input);
    std::erase_if(parcels, [](const auto& parcel) { return parcel.expired(); });
    for (const auto& weak : parcels) {
      auto known = weak.lock();
      if (known && known->source._unsafe_get_target() == input.storage().unsafeGetStorageImpl() &&
          known->span == span && known->unchanged()) {
        return known;
      }
    }
    auto parcel = std::make_shared<Parcel>(input, span);
    for (std::int64_t left = span.size(); left > 0; left -= parcel->pieces.back().bytes.numel()) {
      parcel->pieces.push_back(take(left));
    }
    const at::Tensor bytes = view_of(input.storage(), at::kByte, span.begin, {span.size()}, {1});
    const c10::Stream& download = rank->device.download();
    Fence(rank->device.current()).hold(download);
    Fence(returning).hold(download); // The chunks' earlier contents may still be going up.
    const c10::StreamGuard on_stream(download);
    const auto sending = rank->timeline.span(offload::Lane::Download, "activations", download);
    std::int64_t done = 0;
    for (const Parcel::Piece& piece : parcel->pieces) {
      piece.bytes.copy_(bytes.narrow(0, done, piece.bytes.numel()), /*non_blocking=*/true);
      done += piece.bytes.numel();
    }
    parcel->downloaded = Fence(download);
    parcels.push_back(parcel);
    return parcel;
  }

  /// Memory that has the parcel's bytes after `uploaded`, and where in it they start. The original, if that is still
  /// there.
  std::pair<c10::Storage, std::int64_t> fetch(Parcel& parcel) {
    if (auto original = parcel.source.lock(); original && parcel.unchanged()) {
      return {c10::Storage(std::move(original)), parcel.span.begin};
    }
    if (auto earlier = parcel.returned.lock()) {
      return {c10::Storage(std::move(earlier)), 0};
    }
    const at::Tensor bytes = at::empty({parcel.span.size()}, at::TensorOptions(returning.device()).dtype(at::kByte));
    // This orders it after the download too, for which the computing stream waited when it let the input go.
    Fence(current_stream(returning.device())).hold(returning);
    const c10::StreamGuard on_stream(returning);
    const auto fetching = rank ? rank->timeline.span(offload::Lane::Upload, "activations", returning) : nullptr;
    std::int64_t done = 0;
    for (const Parcel::Piece& piece : parcel.pieces) {
      bytes.narrow(0, done, piece.bytes.numel()).copy_(piece.bytes, /*non_blocking=*/true);
      done += piece.bytes.numel();
    }
    parcel.uploaded = Fence(returning);
    parcel.returned = bytes.storage().getWeakStorageImpl();
    return {bytes.storage(), 0};
  }

  /// The mutex is recursive, since a chunk comes back wherever its last parcel ends.
  std::recursive_mutex mutex;
  /// The context is empty once the engine is gone.
  std::optional<RankContext> rank;
  /// These uploads wait for the computation, so on the weights' stream they would hold the prefetch up.
  c10::Stream returning;
  std::vector<at::Tensor> free_chunks;
  std::weak_ptr<at::Tensor> open_chunk;
  std::int64_t filled = 0;
  std::vector<std::weak_ptr<Parcel>> parcels;
  /// The calls are in the order of forward.
  std::vector<std::weak_ptr<Stowed>> calls;
  /// This call's results are still on the device.
  std::weak_ptr<Stowed> lingering;
};

namespace {

class Stowed final : public StowedInputs, public std::enable_shared_from_this<Stowed> {
 public:
  explicit Stowed(std::shared_ptr<HostActivations::Shelf> shelf)
      : shelf_(std::move(shelf)), stream_(current_stream(shelf_->returning.device())) {}

  ~Stowed() override {
    try {
      let_go();
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): a failed device has nothing left to wait for.
    }
  }

  void add(std::size_t index, const at::Tensor& input) {
    auto parcel = shelf_->send(input);
    const std::int64_t offset = input.storage_offset() - (parcel->span.begin / input.element_size());
    items_.push_back({index, parcel, input.scalar_type(), offset, input.sizes().vec(), input.strides().vec(),
                      input.requires_grad(), input.detach(), parcel->downloaded});
  }

  void add_results(const std::vector<at::Tensor>& results, std::size_t first) override {
    const PlainTensors plain;
    const std::scoped_lock lock(shelf_->mutex);
    if (const auto before = std::exchange(shelf_->lingering, weak_from_this()).lock()) {
      before->let_go();
    }
    first_result_ = first;
    for (std::size_t index = 0; index < results.size() && shelf_->rank; ++index) {
      if (HostActivations::is_worth_stowing(results[index], shelf_->returning.device())) {
        add(first + index, results[index]);
      }
    }
  }

  void take_from(std::vector<at::Tensor>& inputs) override {
    const std::scoped_lock lock(shelf_->mutex);
    for (const Item& item : items_) {
      TORCH_CHECK(item.parcel->unchanged(), "dt::recompute: the function changed input ", item.index,
                  " in place, so it cannot run again. Clone that input first.");
      inputs.at(item.index).reset();
    }
    let_go(first_result_);
  }

  void give_back(std::vector<at::Tensor>& inputs) override {
    const c10::NoGradGuard no_grad;
    const std::scoped_lock lock(shelf_->mutex);
    send_for();
    std::shared_ptr<Stowed> before;
    for (const auto& weak : shelf_->calls) {
      auto call = weak.lock();
      if (call.get() == this) {
        break;
      }
      before = call ? std::move(call) : before;
    }
    try {
      const offload::WithoutRelief only_what_is_spare;
      if (before && before->stream_ == stream_) {
        before->send_for();
      }
    } catch (const c10::OutOfMemoryError&) { // NOLINT(bugprone-empty-catch): they come when they are needed.
    }
    for (const Item& item : items_) {
      inputs.at(item.index) = item.on_device.requires_grad_(item.requires_grad);
    }
    let_go();
  }

 private:
  struct Item {
    std::size_t index;
    std::shared_ptr<Parcel> parcel;
    at::ScalarType dtype;
    /// The offset counts elements from the start of the parcel.
    std::int64_t offset;
    std::vector<std::int64_t> sizes;
    std::vector<std::int64_t> strides;
    bool requires_grad;
    /// Held while a copy may be using it, until `copied`.
    at::Tensor on_device;
    Fence copied;
  };

  void send_for() {
    for (Item& item : items_) {
      if (!item.on_device.defined() || !item.parcel->unchanged()) {
        const auto [storage, start] = shelf_->fetch(*item.parcel);
        const std::int64_t offset = item.offset + (start / static_cast<std::int64_t>(c10::elementSize(item.dtype)));
        item.copied = item.parcel->uploaded;
        item.on_device = view_of(storage, item.dtype, offset, item.sizes, item.strides);
      }
    }
  }

  /// Frees the device memory of the items before place `end`.
  void let_go(std::size_t end = kAll) {
    for (Item& item : items_) {
      if (item.index < end) {
        std::exchange(item.copied, {}).hold(stream_);
        item.on_device.reset();
      }
    }
  }

  static constexpr std::size_t kAll = std::numeric_limits<std::size_t>::max();

  std::shared_ptr<HostActivations::Shelf> shelf_;
  /// The call's, on which autograd runs its backward too.
  c10::Stream stream_;
  std::vector<Item> items_;
  std::size_t first_result_ = kAll;
};

std::shared_ptr<Stowed> stow_on(const std::shared_ptr<HostActivations::Shelf>& shelf,
                                const std::vector<at::Tensor>& inputs) {
  const PlainTensors plain;
  const std::scoped_lock lock(shelf->mutex);
  std::shared_ptr<Stowed> stowed;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (HostActivations::is_worth_stowing(inputs[index], shelf->returning.device())) {
      if (!stowed) {
        stowed = std::make_shared<Stowed>(shelf);
        std::erase_if(shelf->calls, [](const auto& call) { return call.expired(); });
        shelf->calls.push_back(stowed);
      }
      stowed->add(index, inputs[index]);
    }
  }
  return stowed;
}

/// dt::recompute is given no engine, and a frozen block has no parameter that leads to one.
struct Registry {
  std::mutex mutex;
  std::vector<std::shared_ptr<HostActivations::Shelf>> shelves;
};

Registry& registry() {
  static auto* const instance = new Registry; // Never destroyed: an engine may be a static itself.
  return *instance;
}

} // namespace

HostActivations::HostActivations(const RankContext& rank, Offload where) : rank_(rank) {
  if (where == Offload::Cpu && !rank.device.id().is_cpu()) {
    shelf_ = std::make_shared<Shelf>(rank);
    const std::scoped_lock lock(registry().mutex);
    registry().shelves.push_back(shelf_);
  }
}

HostActivations::~HostActivations() {
  if (shelf_) {
    const std::scoped_lock lock(registry().mutex, shelf_->mutex);
    std::erase(registry().shelves, shelf_);
    shelf_->rank.reset();
    shelf_->free_chunks.clear();
  }
}

bool HostActivations::is_worth_stowing(const at::Tensor& input, c10::Device device) {
  return input.device() == device && input.layout() == at::kStrided && !input.is_nested() && !input.is_conj() &&
         !input.is_neg() && !input.is_inference() && input.numel() > 0 && PagedStorage::of(input) == nullptr &&
         span_of(input).size() >= kLeastBytes;
}

std::shared_ptr<StowedInputs> HostActivations::stow(const std::vector<at::Tensor>& inputs) {
  const std::scoped_lock engines(registry().mutex);
  return registry().shelves.empty() ? nullptr : stow_on(registry().shelves.back(), inputs);
}

std::shared_ptr<StowedInputs> HostActivations::stow_here(const std::vector<at::Tensor>& inputs) {
  if (!shelf_) {
    shelf_ = std::make_shared<Shelf>(rank_);
  }
  return stow_on(shelf_, inputs);
}

} // namespace dt::runtime
