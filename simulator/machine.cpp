#include "simulator/machine.h"

#include <torch/csrc/autograd/graph_task.h>

#include <cmath>
#include <cstring>
#include <exception>

namespace dt::sim {
namespace {

/// CUDA takes an upload of up to this size from pageable memory without waiting for the stream.
constexpr std::size_t kSmallCopy = 64 << 10;

Region byte_at(const void* data) {
  return {address_of(data), address_of(data) + 1};
}

bool contains(const Block& block, const Region& region) {
  return block.region.begin <= region.begin && region.end <= block.region.end;
}

std::string describe(const Access& access) {
  return c10::str(access.operation, access.writes ? " writes" : " reads", " on stream ", access.stamp.stream);
}

} // namespace

int& current_stream() {
  thread_local int stream = 0;
  return stream;
}

Machine& machine() {
  static auto* const instance = new Machine; // Never destroyed: tensors may outlive static destructors.
  return *instance;
}

void Machine::configure(const Options& options) {
  synchronize();
  reset_counters();
  const Lock lock(mutex_);
  options_ = options;
  if (!installed_) {
    main_clock_ = {};
  }
  memory_.reset_peak();
  installed_ = true;
}

c10::DataPtr Machine::allocate(BlockKind kind, std::size_t bytes, c10::DataPtr backing) {
  const bool on_device = kind == BlockKind::Device;
  const c10::Device where = on_device ? device() : c10::Device(c10::kCPU);
  if (bytes == 0) {
    return {nullptr, where};
  }
  const auto check_room = [&] {
    const std::int64_t used = on_device ? memory_.device().current : memory_.pinned();
    const std::int64_t capacity = on_device ? options_.capacity : options_.pinned_capacity;
    const std::int64_t wanted = on_device ? Memory::footprint(bytes) : static_cast<std::int64_t>(bytes);
    refusals_ += on_device && wanted > capacity - used ? 1 : 0;
    TORCH_CHECK_WITH(OutOfMemoryError, wanted <= capacity - used, "sim: out of ", on_device ? "device" : "pinned",
                     " memory: tried to allocate ", wanted, " bytes with ", used, " of ", capacity, " in use");
  };

  for (const auto ask = relieve.load(); on_device && ask != nullptr;) {
    if (Memory::footprint(bytes) <= options().capacity - usage().current || !ask(Memory::footprint(bytes))) {
      break;
    }
  }
  Lock lock(mutex_);
  check_room();
  if (!backing) {
    backing = allocate_backing(bytes, options_.shapes_only);
  }
  void* data = backing.get();
  auto block = std::make_shared<Block>();
  block->kind = kind;
  block->region = {address_of(data), address_of(data) + bytes};
  block->backing = std::move(backing);
  block->home = current_stream();
  memory_.add(std::move(block), timeline_.finished());
  ++(on_device ? counters_.device_allocations : counters_.pinned_allocations);
  return {data, data, &Machine::release, where};
}

void Machine::release(void* data) {
  if (data == nullptr) {
    return;
  }
  std::shared_ptr<Block> block; // Freed after the lock is given up.
  const Lock lock(machine().mutex_);
  block = machine().memory_.remove(address_of(data));
}

void Machine::record_stream(const void* data, int stream) {
  const Lock lock(mutex_);
  if (const auto block = memory_.find(byte_at(data))) {
    block->recorded.set(stream);
  }
}

Usage Machine::usage() {
  const Lock lock(mutex_);
  return memory_.device();
}

std::int64_t Machine::refusals() {
  const Lock lock(mutex_);
  return refusals_;
}

void Machine::reset_peak() {
  const Lock lock(mutex_);
  memory_.reset_peak();
}

bool Machine::register_host(const Region& region) {
  TORCH_CHECK(region.begin != 0 && region.bytes() > 0, "sim: cannot register an empty range of host memory");
  const Lock lock(mutex_);
  TORCH_CHECK(!memory_.find(region), "sim: cannot register host memory, part of which is already pinned");
  if (static_cast<std::int64_t>(region.bytes()) > options_.pinned_capacity - memory_.pinned()) {
    return false;
  }
  auto block = std::make_shared<Block>();
  block->kind = BlockKind::Registered;
  block->region = region;
  memory_.add(std::move(block), timeline_.finished());
  ++counters_.registrations;
  return true;
}

void Machine::unregister_host(Address begin) {
  Races races;
  {
    const Lock flights_lock(flights_mutex_);
    Lock lock(mutex_);
    const auto block = memory_.find({begin, begin + 1});
    TORCH_CHECK(block && block->kind == BlockKind::Registered && block->region.begin == begin,
                "sim: cannot unregister an address at which no registered range starts");
    block->log.for_each([&](const Access& access) {
      if (races.empty() && !timeline_.finished().covers(access.stamp)) {
        races.push_back(c10::str("host memory was unregistered while ", describe(access), "; wait for the copy first"));
      }
    });
    memory_.remove(begin);
    lock.unlock();
    flights_.make_way(block->region, races); // The owner may unmap it next.
  }
  report(races);
}

bool Machine::is_pinned(const void* data) {
  const Lock lock(mutex_);
  const auto block = memory_.find(byte_at(data));
  return block && block->kind != BlockKind::Device;
}

void Machine::check_resident(const char* operation, c10::ArrayRef<Use> uses) {
  const Lock lock(mutex_);
  for (const Use& use : uses) {
    const auto block = memory_.find(use.region);
    TORCH_CHECK(block && block->kind == BlockKind::Device && contains(*block, use.region), "sim: ", operation,
                " was given a tensor that lies outside every live allocation of the device");
  }
}

void Machine::run_kernel(const char* operation, double seconds, c10::ArrayRef<Use> uses) {
  for (const Use& use : uses) {
    const auto bytes = static_cast<std::int64_t>(use.writes ? use.region.bytes() : 0);
    largest_result_ = std::max(largest_result_.load(), bytes);
  }
  Races races;
  {
    const Lock lock(mutex_);
    const Stamp stamp = launch(Lane::Kernel, seconds);
    ++counters_.kernels;
    for (const Use& use : uses) {
      if (const auto block = memory_.find(use.region)) {
        touch(*block, {use.region, stamp, operation, use.writes}, races);
      }
    }
  }
  report(races);
}

void Machine::transfer(Lane lane, const Region& host, const Region& on_device, bool non_blocking) {
  const bool uploads = lane == Lane::Upload;
  const char* operation = uploads ? "an upload" : "a download";
  const auto bytes = static_cast<double>(host.bytes());
  const Profile& profile = options_.profile;
  check_resident(operation, Use{on_device});

  Lock flights_lock(flights_mutex_);
  Lock lock(mutex_);
  const auto pinned = memory_.find(host);
  TORCH_CHECK(!pinned || contains(*pinned, host), "sim: ", operation, " of ", host.bytes(),
              " bytes crosses the edge of a pinned range, which CUDA refuses; copy each range by itself");
  const bool in_flight = pinned && non_blocking;
  lock.unlock();

  Races races;
  move_bytes(lane, host, on_device, in_flight, races);

  lock.lock();
  const double link_rate = uploads ? profile.upload_bytes : profile.download_bytes;
  const Stamp stamp = launch(lane, bytes / (pinned ? link_rate : std::min(link_rate, profile.staging_bytes)));
  (uploads ? counters_.uploaded_bytes : counters_.downloaded_bytes) += static_cast<std::int64_t>(host.bytes());
  if (const auto block = memory_.find(on_device)) {
    touch(*block, {on_device, stamp, operation, uploads}, races);
  }
  if (pinned) {
    touch(*pinned, {host, stamp, operation, !uploads}, races);
  } else {
    ++counters_.pageable_copies;
    if (host.bytes() > kSmallCopy) { // The host is held up, but CUDA promises no order for it.
      host_clock().time = timeline_.end_of(stamp.stream).time;
    }
  }
  lock.unlock();

  if (in_flight && !options_.shapes_only) {
    if (uploads) {
      flights_.start_upload(pinned, host, stamp);
    } else {
      flights_.start_download(pinned, host, stamp, bytes_at(on_device.begin));
    }
  }
  flights_lock.unlock();
  if (!non_blocking || (!pinned && !uploads)) {
    synchronize(stamp.stream);
  }
  report(races);
}

void Machine::move_bytes(Lane lane, const Region& host, const Region& on_device, bool held_back, Races& races) {
  if (options_.shapes_only) { // A few bytes are a loss or a flag, on which the caller's next move may depend.
    constexpr std::size_t kFewBytes = 64;
    if (host.bytes() <= kFewBytes) {
      const bool uploads = lane == Lane::Upload;
      std::memcpy(bytes_at((uploads ? on_device : host).begin), bytes_at((uploads ? host : on_device).begin),
                  host.bytes());
    }
  } else if (lane == Lane::Upload) {
    flights_.read(host, bytes_at(on_device.begin));
  } else {
    flights_.make_way(host, races);
    if (!held_back) {
      std::memcpy(bytes_at(host.begin), bytes_at(on_device.begin), host.bytes());
    }
  }
}

void Machine::record(Event& event, int stream) {
  const Lock lock(mutex_);
  event = {timeline_.mark(stream, host_clock().time), {}};
}

void Machine::wait(const Event& event, int stream) {
  const Lock lock(mutex_);
  timeline_.wait(stream, event.point, host_clock().time);
}

bool Machine::query(Event& event) {
  return poll(Lock(mutex_), event.point, event.polls);
}

bool Machine::query(int stream) {
  return poll(Lock(mutex_), timeline_.end_of(stream), stream_polls_[stream]);
}

void Machine::synchronize(const Event& event) {
  block_host(Lock(mutex_), event.point);
}

void Machine::synchronize(int stream) {
  block_host(Lock(mutex_), timeline_.end_of(stream));
}

void Machine::synchronize() {
  Lock lock(mutex_);
  const Point end = timeline_.end_of_all();
  block_host(std::move(lock), end);
}

double Machine::seconds_between(const Event& start, const Event& end) {
  const Lock lock(mutex_);
  return end.point.time - start.point.time;
}

double Machine::host_time() {
  const Lock lock(mutex_);
  return host_clock().time;
}

void Machine::advance_host(double time, double seconds) {
  TORCH_CHECK(seconds >= 0, "sim: cannot spend ", seconds, " seconds");
  if (installed_) {
    const Lock lock(mutex_);
    HostClock& clock = host_clock();
    clock.time = std::max(clock.time, time) + seconds;
  }
}

Counters Machine::counters() {
  const Lock lock(mutex_);
  Counters totals = counters_;
  for (int stream = 0; stream < kStreams; ++stream) {
    if (busy_seconds_[stream] > 0) {
      totals.busy_seconds[stream] = busy_seconds_[stream];
    }
  }
  return totals;
}

void Machine::reset_counters() {
  const Lock lock(mutex_);
  counters_ = {};
  busy_seconds_ = {};
}

void Machine::open_race_log() {
  const Lock lock(mutex_);
  ++race_logs_;
}

void Machine::close_race_log() {
  const Lock lock(mutex_);
  if (--race_logs_ == 0) {
    races_.clear();
  }
}

Races Machine::take_races() {
  const Lock lock(mutex_);
  return std::exchange(races_, {});
}

HostClock& Machine::host_clock() {
  thread_local HostClock own;
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  return in_backward || own.thread == main_clock_.thread ? main_clock_ : own;
}

Stamp Machine::launch(Lane lane, double seconds) {
  const int stream = current_stream();
  HostClock& clock = host_clock();
  clock.time += options_.profile.launch_seconds;
  ++clock.launches;
  busy_seconds_[stream] += seconds;
  return timeline_.enqueue(stream, lane, clock.time, seconds);
}

void Machine::touch(Block& block, const Access& access, Races& races) {
  const auto rival = block.log.add(access, {timeline_.end_of(access.stamp.stream).clock, timeline_.finished()});
  if (!rival) {
    return;
  }
  const char* remedy = rival->before_reuse
                           ? ", in a block that was freed and that the allocator may have handed out again; make the "
                             "stream wait for an event, or call record_stream() before freeing"
                           : "; make the stream wait for an event";
  races.push_back(c10::str(describe(access), " (", access.region.bytes(), " bytes of ",
                           block.kind == BlockKind::Device ? "device" : "pinned", " memory) while ", describe(*rival),
                           remedy));
}

bool Machine::poll(Lock lock, const Point& point, Polls& polls) {
  HostClock& clock = host_clock();
  if (point.time <= clock.time || timeline_.finished().covers(point.clock)) {
    observe(std::move(lock), point);
    return true;
  }
  // Each failure in a row costs twice the last, so that a loop that spins or sleeps ends within some tens of turns.
  constexpr double kFirstPollSeconds = 1e-6;
  const bool spinning = polls.thread == &clock && polls.launches == clock.launches;
  polls = {&clock, clock.launches, spinning ? polls.failures + 1 : 0};
  clock.time = std::min(point.time, clock.time + std::ldexp(kFirstPollSeconds, polls.failures));
  return false;
}

void Machine::block_host(Lock lock, const Point& point) {
  ++counters_.host_waits[host_clock().thread];
  observe(std::move(lock), point);
}

void Machine::observe(Lock lock, const Point& point) {
  HostClock& clock = host_clock();
  clock.time = std::max(clock.time, point.time);
  timeline_.finish(point);
  const VectorClock finished = timeline_.finished();
  lock.unlock();

  Races races;
  {
    const Lock flights_lock(flights_mutex_);
    flights_.land(finished, races);
  }
  report(races);
}

void Machine::report(const Races& races) {
  if (races.empty()) {
    return;
  }
  const Lock lock(mutex_);
  if (race_logs_ > 0) {
    races_.insert(races_.end(), races.begin(), races.end());
    return;
  }
  // While unwinding, the caller is a destructor: throwing would end the process and hide the first error.
  TORCH_CHECK(std::uncaught_exceptions() > 0, "sim: race: ", races.front());
}

} // namespace dt::sim
