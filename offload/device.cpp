#include "offload/device.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace dt::offload {
namespace {

c10::Stream new_stream(c10::Device device, bool high_priority) {
  if (device.is_cpu()) {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, high_priority);
}

} // namespace

Fence::Fence(const c10::Stream& stream) {
  if (!stream.device().is_cpu()) {
    event_ = std::make_shared<c10::Event>(stream.device_type());
    event_->record(stream);
  }
}

void Fence::hold(const c10::Stream& stream) const {
  if (event_) {
    event_->block(stream);
  }
}

void Fence::await() const {
  if (event_) {
    event_->synchronize();
  }
}

// Collectives and conversions run as kernels, and at normal priority would queue behind the model's while every peer,
// or the next transfer, waits.
Device::Device(Backend backend)
    : backend_(std::move(backend)),
      upload_(new_stream(id(), false)),
      download_(new_stream(id(), false)),
      collective_(new_stream(id(), true)),
      conversion_(new_stream(id(), true)) {}

Device::~Device() {
  try {
    empty_cache();
    backend_.close();
  } catch (const c10::Error&) { // NOLINT(bugprone-empty-catch): a failed device has nothing left to restore.
  }
}

void Device::make_current() const {
  c10::impl::VirtualGuardImpl(id().type()).setDevice(id());
}

c10::Stream Device::current() const {
  return c10::impl::VirtualGuardImpl(id().type()).getStream(id());
}

void Device::synchronize() const {
  if (!id().is_cpu()) {
    c10::impl::VirtualGuardImpl(id().type()).synchronizeDevice(id().index());
  }
}

void Device::empty_cache() const {
  if (!id().is_cpu()) {
    c10::getDeviceAllocator(id().type())->emptyCache();
  }
}

std::optional<std::int64_t> Device::take_peak() const {
  if (id().is_cpu()) {
    return std::nullopt;
  }
  c10::DeviceAllocator* allocator = c10::getDeviceAllocator(id().type());
  const auto stats = allocator->getDeviceStats(id().index());
  allocator->resetPeakStats(id().index());
  return (backend_.counts_gaps ? stats.reserved_bytes : stats.allocated_bytes)[0].peak;
}

} // namespace dt::offload
