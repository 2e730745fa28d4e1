#include "comm/nccl/link.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>
#include <nccl.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <future>
#include <random>
#include <stdexcept>
#include <thread>
#include <tuple>
#include <utility>

#include "comm/backoff.h"
#include "comm/errors.h"

// Note [Late enqueue]
// A call on a non-blocking communicator may return before its kernel is on the stream. Until the communicator's state
// is ncclSuccess again, nothing else may go to NCCL or to that stream: an event recorded there would come too early.

namespace dt::comm::nccl {
namespace {

void expect(ncclResult_t result, const char* name) {
  if (result != ncclSuccess && result != ncclInProgress) {
    const std::string_view detail = ncclGetLastError(nullptr);
    throw std::runtime_error(
        fmt::format("NCCL failed in {}: {}{}{}", name, ncclGetErrorString(result), detail.empty() ? "" : ": ", detail));
  }
}

std::runtime_error timed_out(const char* name, std::chrono::milliseconds timeout) {
  return std::runtime_error(
      fmt::format("NCCL's {} did not finish in {:g} s", name, std::chrono::duration<double>(timeout).count()));
}

c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

} // namespace

UniqueId make_unique_id() {
  ncclUniqueId id{};
  expect(ncclGetUniqueId(&id), "ncclGetUniqueId");
  return std::bit_cast<UniqueId>(id);
}

std::string version() {
  int code = 0;
  expect(ncclGetVersion(&code), "ncclGetVersion");
  return fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

template <class Work>
void Link::guarded(Work work) {
  if (failure_) {
    std::rethrow_exception(failure_);
  }
  try {
    TORCH_CHECK(communicator_ != nullptr, "this NCCL communicator has been aborted");
    const c10::DeviceGuard guard(place_.device);
    work();
  } catch (...) {
    failure_ = std::current_exception();
    abort();
    throw;
  }
}

Link::Link(std::shared_ptr<const Platform> platform, Place place, const UniqueId& id, std::function<bool()> given_up)
    : platform_(std::move(platform)), place_(place), given_up_(std::move(given_up)), timeouts_(platform_->timeouts()) {
  const c10::DeviceGuard guard(place_.device); // NCCL binds the communicator to the current device.
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  try {
    expect(ncclCommInitRankConfig(&communicator_, place_.size, std::bit_cast<ncclUniqueId>(id), place_.rank, &config),
           "start-up");
    settle("start-up", timeouts_.start);
  } catch (...) {
    abort();
    throw;
  }
}

// ncclCommDestroy alone would wait for the other ranks without a limit. After ncclCommFinalize it is local.
Link::~Link() {
  if (communicator_ != nullptr && std::uncaught_exceptions() == 0) {
    try {
      guarded([&] {
        drain(timeouts_.collective);
        expect(ncclCommFinalize(communicator_), "ncclCommFinalize");
        settle("shutdown", timeouts_.end);
        ncclCommDestroy(std::exchange(communicator_, nullptr));
      });
    } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): aborting frees the same resources.
    }
  }
  abort();
}

void Link::abort() noexcept {
  if (communicator_ == nullptr) {
    return;
  }
  // ncclCommAbort waits for the device, so on a GPU that is stuck for good it would hide the error for ever.
  try {
    std::packaged_task<void()> task([communicator = std::exchange(communicator_, nullptr), device = place_.device] {
      const c10::DeviceGuard guard(device);
      ncclCommAbort(communicator);
    });
    const std::future<void> aborted = task.get_future();
    std::thread thread(std::move(task));
    if (aborted.wait_for(timeouts_.end) == std::future_status::ready) {
      thread.join();
    } else {
      thread.detach();
    }
  } catch (const std::exception&) { // NOLINT(bugprone-empty-catch): with no thread to be had, exit cleans up.
  }
}

bool Link::in_progress() const {
  if (given_up_()) {
    throw PeerFailure(fmt::format("rank {} stopped its NCCL collectives after a failure", place_.rank));
  }
  ncclResult_t state = ncclSuccess;
  expect(ncclCommGetAsyncError(communicator_, &state), "ncclCommGetAsyncError");
  expect(state, "the background");
  return state == ncclInProgress;
}

void Link::settle(const char* name, std::chrono::milliseconds timeout) const {
  for (const Backoff backoff; in_progress(); backoff.pause()) {
    if (backoff.waited() > timeout) {
      throw timed_out(name, timeout);
    }
  }
}

void Link::finish_enqueue(const char* name, c10::Stream stream) {
  settle(name, testing_ ? timeouts_.start : timeouts_.collective); // See Note [Late enqueue].
  if (spare_events_.empty()) {
    spare_events_.emplace_back(place_.device.type());
  }
  pending_.push_back({std::move(spare_events_.back()), name, Clock::now()});
  spare_events_.pop_back();
  pending_.back().done.record(stream);
}

void Link::retire(std::chrono::milliseconds timeout) {
  std::ignore = in_progress();
  while (!pending_.empty() && platform_->reached(pending_.front().done)) {
    spare_events_.push_back(std::move(pending_.front().done));
    pending_.pop_front();
  }
  if (!pending_.empty() && Clock::now() - pending_.front().issued > timeout) {
    throw timed_out(pending_.front().name, timeout);
  }
}

void Link::drain(std::chrono::milliseconds timeout) {
  const Backoff backoff;
  for (retire(timeout); !pending_.empty(); retire(timeout)) {
    backoff.pause();
  }
}

void Link::check() {
  guarded([&] { retire(timeouts_.collective); });
}

void Link::gather(const at::Tensor& buffer) {
  guarded([&] {
    retire(timeouts_.collective);
    const c10::Stream stream = current_stream(place_.device);
    const std::size_t slice = buffer.nbytes() / place_.size;
    auto* whole = static_cast<std::byte*>(buffer.mutable_data_ptr());
    expect(ncclAllGather(whole + place_.rank * slice, whole, slice, ncclUint8, communicator_,
                         static_cast<cudaStream_t>(platform_->handle(stream))),
           "all_gather");
    finish_enqueue("all_gather", stream);
  });
}

void Link::exchange(const at::Tensor& receive, const at::Tensor& send) {
  guarded([&] {
    retire(timeouts_.collective);
    const c10::Stream stream = current_stream(place_.device);
    auto* handle = static_cast<cudaStream_t>(platform_->handle(stream));
    const std::size_t slice = send.nbytes() / place_.size;
    const auto* from = static_cast<const std::byte*>(send.const_data_ptr());
    auto* to = static_cast<std::byte*>(receive.mutable_data_ptr());

    expect(ncclGroupStart(), "all_to_all");
    try {
      for (int peer = 0; peer < place_.size; ++peer) {
        if (peer != place_.rank) {
          expect(ncclSend(from + peer * slice, slice, ncclUint8, peer, communicator_, handle), "all_to_all");
          expect(ncclRecv(to + peer * slice, slice, ncclUint8, peer, communicator_, handle), "all_to_all");
        }
      }
    } catch (...) {
      ncclGroupEnd(); // An open group would swallow this thread's later calls.
      throw;
    }
    expect(ncclGroupEnd(), "all_to_all");
    finish_enqueue("all_to_all", stream);
  });
}

void Link::reduce_scatter(const at::Tensor& buffer) {
  guarded([&] {
    retire(timeouts_.collective);
    const c10::Stream stream = current_stream(place_.device);
    const std::size_t slice = buffer.numel() / place_.size;
    auto* whole = static_cast<float*>(buffer.mutable_data_ptr());
    expect(ncclReduceScatter(whole, whole + place_.rank * slice, slice, ncclFloat32, ncclSum, communicator_,
                             static_cast<cudaStream_t>(platform_->handle(stream))),
           "reduce_scatter");
    finish_enqueue("reduce_scatter", stream);
  });
}

void Link::self_test(std::int64_t slice_bytes) {
  // Slice r holds the noise that seed(r) gives.
  const auto noise = [&](auto seed) {
    std::vector<std::uint8_t> bytes;
    bytes.reserve(slice_bytes * place_.size);
    for (int r = 0; r < place_.size; ++r) {
      std::minstd_rand random(1 + seed(r));
      std::generate_n(std::back_inserter(bytes), slice_bytes, [&] { return static_cast<std::uint8_t>(random()); });
    }
    return bytes;
  };
  const auto upload = [&](std::vector<std::uint8_t> bytes) {
    return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).to(place_.device);
  };
  const auto verify = [&](const char* name, const at::Tensor& result, const std::vector<std::uint8_t>& expected) {
    if (std::memcmp(result.cpu().const_data_ptr(), expected.data(), expected.size()) != 0) {
      throw std::runtime_error(fmt::format("NCCL's {} delivered wrong data", name));
    }
  };
  const int me = place_.rank;
  const auto route = [&](int from, int to) { return (from + 1) * place_.size + to; };

  testing_ = true;
  guarded([&] {
    const at::Tensor gathered = upload(noise([&](int) { return me; }));
    const at::Tensor received = upload(noise([&](int) { return me; }));
    const at::Tensor sent = upload(noise([&](int r) { return route(me, r); }));
    // Each is drained at once, since a copy, or the connecting of the next, would wait behind a stuck kernel.
    gather(gathered);
    drain(timeouts_.self_test);
    exchange(received, sent);
    drain(timeouts_.self_test);
    // The data is checked last, so that a rank with wrong data leaves no other waiting.
    verify("all_gather", gathered, noise([](int r) { return r; }));
    verify("all_to_all", received, noise([&](int r) { return r == me ? me : route(r, me); }));
  });
  testing_ = false;
}

} // namespace dt::comm::nccl
