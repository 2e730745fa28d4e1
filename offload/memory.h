#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/shared_file.h"
#include "offload/device.h"
#include "offload/ledger.h"

namespace dt::offload {

class IoPool;

/// Only what is copied to or from the device is worth pinning.
enum class Pinned : std::uint8_t {
  No,
  /// It is large, and can be copied through a small buffer instead. Once the system refuses to pin anything, all such
  /// memory is unpinned for good, which leaves the room to those buffers.
  IfRoom,
  Yes,
};

struct MemoryOptions {
  /// This rank's part of the machine's memory.
  std::int64_t host_budget = 0;
  /// The budgets still guide placement, but nothing is refused for passing them.
  bool overcommits = false;
  /// Starts an out-of-memory message, as in "rank 2 of 4".
  std::string who;
  /// Ends it: what the user can change, given what the ledger holds.
  std::function<std::string(Tier, const Ledger&)> remedy = [](Tier, const Ledger&) { return std::string(); };
};

/// Hands out flat tensors on a tier, each under its purpose on the ledger for as long as it lives, and throws
/// c10::OutOfMemoryError past a budget.
///
/// Nothing here tracks streams: a tensor is dropped only once all work on it has ended, and a new device tensor
/// belongs to the current stream like any other.
class Memory {
 public:
  Memory(const Device& device, MemoryOptions options);

  /// The tensor is not initialised.
  [[nodiscard]] at::Tensor on_device(Purpose purpose, std::int64_t numel, at::ScalarType dtype);
  /// The tensor is zeros, and takes whole pages. Where pinning is refused the memory is pageable, and that is said
  /// once.
  [[nodiscard]] at::Tensor on_host(Purpose purpose, std::int64_t numel, at::ScalarType dtype, Pinned pinned);
  /// Maps the part of `file` at `offset`, a multiple of the page size, which `sharers` ranks hold together.
  [[nodiscard]] at::Tensor shared(Purpose purpose, std::int64_t numel, at::ScalarType dtype, Pinned pinned,
                                  const SharedFile& file, std::int64_t offset, int sharers);

  [[nodiscard]] static std::int64_t whole_pages(std::int64_t bytes);

  /// All work on the contents of homes, buffers and files goes through here, apart from the bookkeeping around it. A
  /// backend that only accounts for memory can so leave that work out.
  void access(c10::function_ref<void()> work) const { device_.backend().access(work); }

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const Ledger& ledger() const { return ledger_; }
  [[nodiscard]] Ledger& ledger() { return ledger_; }
  [[nodiscard]] const std::string& who() const { return options_.who; }
  [[nodiscard]] std::int64_t host_budget() const { return options_.host_budget; }
  /// How often memory has been refused, here or by LibTorch's allocator.
  [[nodiscard]] std::int64_t refusals() const { return refusals_ + device_.backend().refusals(); }
  /// Whether Pinned::IfRoom has come to mean pageable.
  [[nodiscard]] bool is_short_of_pins() const { return pinning_refused_; }
  /// Who holds the tier's memory, and what the user can change.
  [[nodiscard]] std::string explain(Tier tier) const;

  /// All homes in files share these buffers and their threads, for as long as there is one.
  std::weak_ptr<IoPool> io_pool;

 private:
  struct Mapping {
    int descriptor = -1;
    std::int64_t offset = 0;
    int sharers = 1;
  };
  /// The memory that is pinned now, by its start. It is shared with the tensors, which may outlive this.
  struct Pins {
    std::mutex mutex;
    std::map<void*, Pinned> kinds;
  };

  void pin(void* data, std::size_t bytes, Pinned pinned);
  at::Tensor map(Purpose purpose, std::int64_t numel, at::ScalarType dtype, Pinned pinned, Mapping mapping);
  [[noreturn]] void refuse(Tier tier, Purpose purpose, std::int64_t bytes);

  const Device& device_;
  MemoryOptions options_;
  Ledger ledger_;
  std::shared_ptr<Pins> pins_ = std::make_shared<Pins>();
  std::atomic<bool> pinning_refused_ = false;
  std::atomic<std::int64_t> refusals_ = 0;
};

/// The start of a byte tensor, as `numel` elements of another type.
[[nodiscard]] at::Tensor view_as(const at::Tensor& bytes, std::int64_t numel, at::ScalarType dtype);

} // namespace dt::offload
