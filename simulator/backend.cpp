#include "simulator/backend.h"

#include "simulator/machine.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/version.h>

namespace dt::sim {
namespace {

c10::Stream stream_at(int index) {
  return c10::Stream(c10::Stream::UNSAFE, device(), index);
}

int index_of(const c10::Stream& stream) {
  TORCH_CHECK(stream.device_type() == kDeviceType && stream.id() >= 0 && stream.id() < kStreams, "sim: ", stream,
              " is not a stream of the simulated device");
  return static_cast<int>(stream.id());
}

Event& recorded(void* event) {
  TORCH_CHECK(event != nullptr, "sim: waiting for an event that was never recorded orders nothing; record it first");
  return *static_cast<Event*>(event);
}

void check_index(c10::DeviceIndex index) {
  TORCH_CHECK(index <= 0, "sim: there is one simulated device, sim:0");
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override { return machine().allocate(BlockKind::Device, bytes); }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &Machine::release; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    // As on CUDA, it does nothing for memory that this pointer does not own, such as a range of a slab.
    if (data.get_deleter() == &Machine::release) {
      machine().record_stream(data.get(), index_of(stream));
    }
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    constexpr auto kAll = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const Usage usage = machine().usage();
    c10::CachingDeviceAllocator::DeviceStats stats;
    for (auto* figure : {&stats.allocated_bytes, &stats.active_bytes, &stats.reserved_bytes}) {
      (*figure)[kAll].current = usage.current;
      (*figure)[kAll].peak = usage.peak;
    }
    stats.num_ooms = machine().refusals();
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {}
  void resetPeakStats(c10::DeviceIndex /*index*/) override { machine().reset_peak(); }
  std::pair<std::size_t, std::size_t> getMemoryInfo(c10::DeviceIndex /*index*/) override {
    const std::int64_t capacity = machine().options().capacity;
    return {std::max<std::int64_t>(0, capacity - machine().usage().current), capacity};
  }
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override { return machine().allocate(BlockKind::Pinned, bytes); }
  void copy_data(void* to, const void* from, std::size_t bytes) const override { default_copy_data(to, from, bytes); }
  bool record_event(void* data, void* /*context*/, c10::Stream /*stream*/) override {
    return machine().is_pinned(data);
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

at::HostAllocator* pinned_allocator() {
  static auto* const allocator = new PinnedAllocator;
  return allocator;
}

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return kDeviceType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  [[nodiscard]] c10::Device getDevice() const override { return device(); }
  void setDevice(c10::Device next) const override { check_index(next.index()); }
  void uncheckedSetDevice(c10::Device /*next*/) const noexcept override {}
  [[nodiscard]] c10::Device exchangeDevice(c10::Device next) const override {
    setDevice(next);
    return device();
  }

  [[nodiscard]] c10::Stream getStream(c10::Device /*device*/) const override { return stream_at(current_stream()); }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device /*device*/) const override { return stream_at(0); }
  [[nodiscard]] c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream_at(1 + static_cast<int>(streams_given_++ % (kStreams - 1)));
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device on, bool /*high_priority*/) const override {
    return getNewStream(on, 0);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream next) const override {
    return stream_at(std::exchange(current_stream(), index_of(next)));
  }
  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override { return machine().query(index_of(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override { machine().synchronize(index_of(stream)); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { machine().synchronize(); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    c10::getDeviceAllocator(kDeviceType)->recordStream(data, stream);
  }
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  void waitStream(const c10::Stream& waiter, const c10::Stream& source) const override {
    Event event;
    machine().record(event, index_of(source));
    machine().wait(event, index_of(waiter));
  }
#endif

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) {
      *event = new Event;
    }
    machine().record(recorded(*event), index_of(stream));
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    machine().wait(recorded(event), index_of(stream));
  }
  bool queryEvent(void* event) const override { return machine().query(recorded(event)); }
  void synchronizeEvent(void* event) const override { machine().synchronize(recorded(event)); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    return 1e3 * machine().seconds_between(recorded(start), recorded(end));
  }

 private:
  mutable std::atomic<unsigned> streams_given_ = 0;
};

/// A CPU generator under the device's name, so that both devices draw the same numbers from one seed.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(at::Generator host)
      : GeneratorImpl(sim::device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), host_(std::move(host)) {}

  [[nodiscard]] const at::Generator& host() const { return host_; }

  void set_current_seed(std::uint64_t value) override { host_.set_current_seed(value); }
  [[nodiscard]] std::uint64_t current_seed() const override { return host_.current_seed(); }
  std::uint64_t seed() override { return host_.seed(); }
  void set_offset(std::uint64_t offset) override { host_.set_offset(offset); }
  [[nodiscard]] std::uint64_t get_offset() const override { return host_.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host_.unsafeGetGeneratorImpl()->set_state(state); }
  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host_.unsafeGetGeneratorImpl()->get_state();
  }

 private:
  [[nodiscard]] Generator* clone_impl() const override { return new Generator(host_.clone()); }

  at::Generator host_;
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return 1; }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return 0; }
  void setCurrentDevice(c10::DeviceIndex index) const override { check_index(index); }
  c10::Device getDeviceFromPtr(void* /*data*/) const override { return device(); }
  bool isPinnedPtr(const void* data) const override { return machine().is_pinned(data); }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }

  [[nodiscard]] const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override { return default_; }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    return at::make_generator<Generator>(at::detail::createCPUGenerator());
  }

 private:
  at::Generator default_ = at::make_generator<Generator>(
      at::detail::createCPUGenerator(at::detail::getDefaultCPUGenerator().current_seed()));
};

} // namespace

c10::Allocator* device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return allocator;
}

at::Generator host_generator(const std::optional<at::Generator>& given) {
  const at::Generator& generator = given && given->defined() ? *given : at::globalContext().defaultGenerator(device());
  TORCH_CHECK(generator.device().type() == kDeviceType, "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<Generator>()->host();
}

void register_backend() {
  // LibTorch keeps these pointers until the process ends.
  static auto* const guard = new Guard;
  static auto* const hooks = new Hooks;
  c10::register_privateuse1_backend("sim");
  c10::impl::registerDeviceGuard(kDeviceType, guard);
  at::RegisterPrivateUse1HooksInterface(hooks);
  c10::SetAllocator(kDeviceType, device_allocator());
  at::setHostAllocator(kDeviceType, pinned_allocator());
  at::globalContext().lazyInitDevice(kDeviceType); // Until then, is_pinned() is false for everything.
}

} // namespace dt::sim
