#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/nccl/platform.h"

struct ncclComm;

namespace dt::comm::nccl {

using UniqueId = std::array<std::byte, 128>;

/// Rank 0 calls it, and must live until the Link has started.
[[nodiscard]] UniqueId make_unique_id();

/// Returns the version of the loaded library, such as "2.27.5".
[[nodiscard]] std::string version();

/// One non-blocking NCCL communicator, with a deadline on every wait. It needs no MPI, so that the probe runs the very
/// code that training does. After any failure it is aborted, and every call throws that failure again.
class Link {
 public:
  struct Place {
    int rank = 0;
    int size = 1;
    at::Device device = at::kCPU; // The device must have an index.
  };

  /// Collective. Once `given_up` returns true, waits throw PeerFailure.
  Link(std::shared_ptr<const Platform> platform, Place place, const UniqueId& id, std::function<bool()> given_up);
  /// Waits for the other ranks for a few seconds at most, and not at all after a failure.
  ~Link();
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  // These do the work of Communicator's gather_bytes, exchange_bytes, sum_floats and check.
  void gather(const at::Tensor& buffer);
  void exchange(const at::Tensor& receive, const at::Tensor& send);
  void reduce_scatter(const at::Tensor& buffer);
  void check();

  /// Collective. Gathers and exchanges slices of this many bytes, and throws unless the right ones arrive in time.
  /// NCCL connects ranks at first use, so this also makes it take its device memory now.
  void self_test(std::int64_t slice_bytes);

  /// Stops this rank's collectives, finished or not.
  void abort() noexcept;

 private:
  using Clock = std::chrono::steady_clock;

  struct Pending {
    c10::Event done;
    const char* name;
    Clock::time_point issued;
  };

  template <class Work>
  void guarded(Work work);
  [[nodiscard]] bool in_progress() const;
  void settle(const char* name, std::chrono::milliseconds timeout) const;
  void finish_enqueue(const char* name, c10::Stream stream);
  void retire(std::chrono::milliseconds timeout);
  void drain(std::chrono::milliseconds timeout);

  std::shared_ptr<const Platform> platform_;
  Place place_;
  std::function<bool()> given_up_;
  Timeouts timeouts_;
  bool testing_ = false;
  ncclComm* communicator_ = nullptr;
  std::exception_ptr failure_;
  std::deque<Pending> pending_;
  std::vector<c10::Event> spare_events_;
};

} // namespace dt::comm::nccl
