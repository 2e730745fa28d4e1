#include "runtime/paging/pager.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "dt/errors.h"
#include "dt/run.h"

namespace dt::runtime {
namespace {

using partition::DiskPrefetcher;

constexpr int kStepMark = -1;
constexpr int kRecallMark = -2;
constexpr std::int64_t kAnyTime = -2;
/// Buckets that are about to be used have this time, so nothing but a fault displaces them.
constexpr std::int64_t kRightAway = -1;
constexpr std::size_t kLongestLookahead = 64;
/// A large cache holds far more than that, and the link would idle until its end came in sight. So once in a few uses
/// the pager looks this far for the next frozen buckets that are missing. Trained ones would take the link from
/// their own updates.
constexpr std::size_t kLongestSearch = 2048;
constexpr std::int64_t kUsesBetweenSearches = 4;
constexpr std::size_t kMostFound = 16;
/// Reading looks further ahead, since only a few of the buckets may be on a disk.
constexpr std::size_t kLongestReadAhead = 256;
/// This time lies beyond any forecast. Such buckets leave first, the least recently wanted before the others.
constexpr std::int64_t kNotForeseen = std::int64_t{1} << 40;

/// The room that a bucket takes in a slab: up to a 64th more than its size, so that buckets that differ only by a bias
/// fit each other's places.
std::int64_t footprint(const Bucket& bucket) {
  const auto step = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(bucket.bytes())) / 64);
  return (bucket.bytes() + step - 1) / step * step;
}

} // namespace

Pager::Pager(const RankContext& rank, partition::WeightFetcher& fetcher, WriteSet& writes, std::int64_t bucket_size)
    : rank_(rank), fetcher_(fetcher), writes_(writes), bucket_size_(bucket_size) {}

void Pager::add(Bucket& bucket) {
  const std::scoped_lock lock(mutex_);
  residences_[bucket.id].bucket = &bucket;
}

void Pager::remove(Bucket& bucket) {
  const std::scoped_lock lock(mutex_);
  evict(residences_.at(bucket.id));
  residences_.erase(bucket.id);
}

void Pager::acquire(Bucket& bucket) {
  report_progress();
  if (bucket.is_spent) {
    throw InputError("backward uses the weights from " + bucket.name +
                     " on after it has updated them, as it does one that is also read detached. Leave "
                     "--update_in_backward out for this model.");
  }
  const std::scoped_lock lock(mutex_);
  Residence& residence = residences_.at(bucket.id);
  uses_ += c10::GradMode::is_enabled() ? 1 : 0;
  // An operator's nested calls repeat its buckets, and say nothing new about the order.
  const bool news = residence.holders == 0 && std::exchange(last_recorded_, bucket.id) != bucket.id;
  if (news) {
    computing_.reset();
    forecast_.record(bucket.id);
    ++tick_;
  }
  if (residence.holders == 0) {
    bring(residence, news);
  }
  const c10::Stream stream = rank_.device.current();
  if (std::ranges::find(residence.readers, stream) == residence.readers.end()) {
    residence.ready.hold(stream);
    residence.readers.push_back(stream);
  }
  if (news) {
    computing_ = rank_.timeline.span(offload::Lane::Compute, bucket.name, stream);
  }
  ++residence.holders;
}

void Pager::bring(Residence& residence, bool news) {
  const Bucket& bucket = *residence.bucket;
  // A guard, unlike an operator, may outlast the loan.
  const bool may_borrow = !Nested::is_outermost();
  if (residence.written || (loan_ != nullptr && residence.slab == loan_ && !may_borrow)) {
    evict(residence);
  }
  const auto waiting =
      residence.state == State::Present ? nullptr : rank_.timeline.span(offload::Lane::HostWait, bucket.name);
  residence.last_wanted = tick_;
  if (residence.state == State::Absent && !place(residence, kAnyTime, may_borrow)) {
    add_slab(Purpose::PagedWeights,
             footprint(bucket)); // One operator needs more buckets at once than there is room for.
    const bool placed = place(residence, kAnyTime, may_borrow);
    TORCH_INTERNAL_ASSERT(placed, "a new slab has no room");
  }
  if (residence.state == State::Placed) {
    if (bucket.is_staged()) { // The launch may have to wait for the disk, which then has more to go on with.
      read_ahead(residence);
    }
    launch(residence);
  }
  if (news && launched_ < residences_.size()) {
    prefetch(bucket.id);
    read_ahead(residence);
  }
  if (residence.state == State::Arriving) {
    arrive(residence);
  }
}

void Pager::release(Bucket& bucket) noexcept {
  const std::scoped_lock lock(mutex_);
  --residences_.find(bucket.id)->second.holders;
}

bool Pager::place(Residence& residence, std::int64_t displaces_after, bool may_borrow) {
  const Bucket& bucket = *residence.bucket;
  if (at::Tensor own = bucket.home->place(); own.defined()) {
    residence.whole = std::move(own);
    residence.state = State::Placed;
    return true;
  }
  const auto may_leave = [&](int id) {
    const Residence& tenant = residences_.at(id);
    const std::int64_t when = needed_in(tenant);
    return tenant.holders == 0 && when > displaces_after ? std::optional(when) : std::nullopt;
  };
  // The loan is for the link to run ahead, which a bucket that is made on the device would only hinder.
  may_borrow = may_borrow && bucket.home->tier() != offload::Tier::Device;
  offload::Slab* slab = nullptr;
  offload::Slab::Window window;
  for (offload::Slab& candidate : slabs_) {
    auto found = candidate.best_window(footprint(bucket), may_leave);
    if (found && (may_borrow || &candidate != loan_) && (slab == nullptr || found->needed_in > window.needed_in)) {
      slab = &candidate;
      window = std::move(*found);
    }
  }
  if (slab == nullptr) {
    return false;
  }
  for (const int tenant : window.tenants) {
    evict(residences_.at(tenant));
  }
  residence.slab = slab;
  residence.offset = window.offset;
  residence.guards = slab->take(bucket.id, window.offset, footprint(bucket));
  residence.whole = slab->bytes(window.offset, bucket.bytes()).view(bucket.dtype);
  residence.state = State::Placed;
  return true;
}

std::int64_t Pager::needed_in(const Residence& residence) const {
  if (residence.last_wanted == tick_) {
    return kRightAway;
  }
  // A bucket that would come back over the network costs more than an upload, so it counts as needed sooner.
  const bool is_remote = residence.bucket->is_sharded() && rank_.world.local_size() < rank_.world.size();
  const auto distance = forecast_.distance(residence.bucket->id);
  return distance ? *distance / (is_remote ? 2 : 1) : kNotForeseen + tick_ - residence.last_wanted;
}

void Pager::launch(Residence& residence) {
  residence.ticket = fetcher_.fetch(*residence.bucket, residence.whole, residence.guards, residence.ready);
  residence.state = State::Arriving;
  ++launched_;
}

void Pager::arrive(Residence& residence) {
  rank_.sequencer.wait(residence.ticket);
  auto* base = static_cast<std::byte*>(residence.whole.data_ptr());
  for (const Parameter& parameter : residence.bucket->parameters) {
    storage_of(parameter).point_at(base + (parameter.range.begin * residence.whole.element_size()));
  }
  residence.state = State::Present;
}

void Pager::evict(Residence& residence) {
  if (residence.state == State::Absent) {
    return;
  }
  if (residence.holders > 0) {
    throw InputError("a dt::ResidentGuard is still alive. End it before stepping the optimizer or changing models.");
  }
  offload::Fences last_uses;
  if (residence.state == State::Present) {
    for (const c10::Stream& stream : residence.readers) {
      last_uses.emplace_back(stream);
    }
    for (const Parameter& parameter : residence.bucket->parameters) {
      storage_of(parameter).point_at(nullptr);
    }
  } else if (residence.state == State::Placed || rank_.sequencer.withdraw(residence.ticket)) {
    last_uses = residence.guards;
  } else {
    rank_.sequencer.wait(residence.ticket);
    last_uses = {residence.ready};
  }
  launched_ -= residence.state == State::Placed ? 0 : 1;
  if (residence.slab != nullptr) {
    residence.slab->give_back(residence.offset, std::exchange(last_uses, {}));
  }
  residence = {.bucket = residence.bucket, .guards = std::move(last_uses), .last_wanted = residence.last_wanted};
}

void Pager::evict(Bucket& bucket) {
  const std::scoped_lock lock(mutex_);
  evict(residences_.at(bucket.id));
}

at::Tensor Pager::lend_or_evict(Bucket& bucket) {
  const std::scoped_lock lock(mutex_);
  Residence& residence = residences_.at(bucket.id);
  if (residence.state != State::Present || residence.holders > 0 || residence.written || bucket.is_sharded() ||
      residence.readers != std::vector{rank_.device.current()}) {
    evict(residence);
  }
  return residence.whole;
}

void Pager::evict_all() {
  const std::scoped_lock lock(mutex_);
  for (auto& [id, residence] : residences_) {
    evict(residence);
  }
}

void Pager::mark_step() {
  const std::scoped_lock lock(mutex_);
  computing_.reset();
  forecast_.record(kStepMark);
  last_recorded_ = kStepMark;
}

template <typename Visit>
void Pager::foresee(int current, std::size_t events, const Visit& visit) {
  bool past_step = false;
  const std::span<const int> future = forecast_.future();
  // Without a forecast, the best guess is the order of registration.
  for (std::size_t ahead = 0; ahead < events && (future.empty() || ahead < future.size()); ++ahead) {
    const int id = future.empty() ? current + 1 + static_cast<int>(ahead) : future[ahead];
    past_step = past_step || id == kStepMark;
    const auto found = residences_.find(id);
    const bool wanted =
        found != residences_.end() && !found->second.bucket->is_spent && !(past_step && found->second.bucket->trained);
    if (wanted && !visit(found->second, ahead)) {
      return;
    }
  }
}

// The next `lookahead_bytes_` are fetched whatever has to leave. Beyond them the link is kept busy only where that
// displaces buckets needed later than the fetched one's use after next: so it is in forward and backward, which undo
// each other's order. In a loop that only runs forward, it would turn every hit into a miss.
// A bucket that backward does not need may displace what those before it may, or it would hold all later ones up.
std::vector<Pager::Expected> Pager::upcoming(int current) {
  std::vector<Expected> result;
  std::int64_t bytes = 0;
  std::int64_t first_return = kNotForeseen;
  std::size_t found = 0;
  const bool searches = cache_ != nullptr && tick_ % kUsesBetweenSearches == 0 && !forecast_.future().empty();
  foresee(current, searches ? kLongestSearch : kLongestLookahead, [&](Residence& residence, std::size_t ahead) {
    if (ahead >= kLongestLookahead && (residence.state != State::Absent || residence.bucket->trained)) {
      return true;
    }
    const int id = residence.bucket->id;
    const std::int64_t again = forecast_.distance(id, ahead + 1).value_or(kNotForeseen);
    if (ahead >= kLongestLookahead) {
      result.push_back({&residence, again});
      return ++found < kMostFound;
    }
    // One that keeps recurring, as a LoRA's does, says nothing about a turn of direction.
    if (std::cmp_equal(forecast_.distance(id).value_or(0), ahead) && std::cmp_greater_equal(again, kLongestLookahead)) {
      first_return = std::min(first_return, again);
    }
    if (residence.last_wanted == tick_) {
      return true;
    }
    bytes += residence.bucket->bytes();
    if (bytes <= lookahead_bytes_ || result.empty()) {
      residence.last_wanted = tick_;
      result.push_back({&residence, kRightAway});
    } else if (!forecast_.future().empty()) {
      result.push_back({&residence, std::min(again, first_return)});
    }
    return true;
  });
  return result;
}

// Places are chosen without regard to how far an update has got, so that ranks that run the same code evict alike.
void Pager::prefetch(int current) {
  for (const auto& [residence, displaces_after] : upcoming(current)) {
    const bool before_recall =
        forecast_.distance(residence->bucket->id).value_or(0) < forecast_.distance(kRecallMark).value_or(kNotForeseen);
    if (residence->state == State::Absent && !place(*residence, displaces_after, before_recall)) {
      break;
    }
    const Bucket& bucket = *residence->bucket;
    if (residence->state == State::Placed &&
        (bucket.is_staged() ? fetcher_.disk_prefetcher().is_ready(bucket)
                            : bucket.is_sharded() || bucket.gate.is_open(rank_.device.clock().now()))) {
      launch(*residence);
    }
  }
}

void Pager::read_ahead(const Residence& current) {
  DiskPrefetcher& disk_prefetcher = fetcher_.disk_prefetcher();
  std::int64_t room = disk_prefetcher.capacity();
  if (room == 0) {
    return;
  }
  std::vector<DiskPrefetcher::Wish> wishes;
  const auto wish = [&](const Residence& residence, std::size_t /*ahead*/) {
    const Bucket* bucket = residence.bucket;
    if (bucket->is_staged() && residence.state != State::Present &&
        std::ranges::find(wishes, bucket, &DiskPrefetcher::Wish::bucket) == wishes.end()) {
      wishes.push_back({bucket, residence.state == State::Arriving});
      room -= residence.state == State::Arriving ? 0 : bucket->shard_bytes();
    }
    return room > 0;
  };
  wish(current, 0);
  foresee(current.bucket->id, kLongestReadAhead, wish);
  disk_prefetcher.expect(wishes);
}

std::int64_t Pager::paged_bytes() const {
  std::int64_t total = 0;
  for (const auto& [id, residence] : residences_) {
    total += residence.bucket->home->place().defined() ? 0 : footprint(*residence.bucket);
  }
  return total;
}

// The largest bucket finds a place on one side of whichever is in use, and smaller ones queue up behind it.
std::int64_t Pager::least_room() const {
  std::int64_t largest = 0;
  for (const auto& [id, residence] : residences_) {
    largest = std::max(largest, footprint(*residence.bucket));
  }
  return (2 * largest) + (4 * std::min(largest, bucket_size_));
}

void Pager::shrink() {
  const std::scoped_lock lock(mutex_);
  for (auto& [id, residence] : residences_) {
    if (!residence.bucket->home->place().defined()) {
      evict(residence);
    }
  }
  rank_.device.synchronize();
  slabs_.clear();
  cache_ = loan_ = nullptr;
  step_began_ = tick_;
  recalled_at_.reset();
  rank_.device.empty_cache();
  lookahead_bytes_ = least_room() / 2;
  most_paged_bytes_ = paged_bytes();
  add_slab(Purpose::PagedWeights, std::min(least_room(), paged_bytes()));
}

bool Pager::fit() {
  const std::scoped_lock lock(mutex_);
  most_paged_bytes_ = std::max(most_paged_bytes_, paged_bytes());
  const bool has_least = !slabs_.empty() && &slabs_.front() != cache_;
  if ((has_least ? slabs_.front().size() : 0) >= std::min(least_room(), paged_bytes())) {
    return false;
  }
  shrink();
  return true;
}

void Pager::grow(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::int64_t room = 0;
  for (const offload::Slab& slab : slabs_) {
    room += &slab == loan_ ? 0 : slab.size();
  }
  // With room for everything the first slab counts for nothing: its free pieces may be too small to use.
  if (cache_ == nullptr && room < most_paged_bytes_ && bytes > 0) {
    const offload::WithoutRelief only_what_is_spare;
    add_slab(Purpose::CachedWeights, std::min(bytes, most_paged_bytes_));
    cache_ = &slabs_.back();
  }
}

offload::Answer Pager::drop_cache() {
  const std::scoped_lock lock(mutex_);
  if (cache_ == nullptr) {
    return offload::Answer::NothingLeft;
  }
  const auto is_held = [&](const auto& entry) { return entry.second.slab == cache_ && entry.second.holders > 0; };
  if (adding_slab_ || std::ranges::any_of(residences_, is_held)) {
    return operator_can_repeat() ? offload::Answer::LetItFail : offload::Answer::NothingLeft;
  }
  empty(*cache_);
  rank_.device.synchronize();
  slabs_.remove_if([dropped = std::exchange(cache_, nullptr)](const offload::Slab& slab) { return &slab == dropped; });
  return offload::Answer::Freed;
}

void Pager::empty(const offload::Slab& slab) {
  for (auto& [id, residence] : residences_) {
    if (residence.slab == &slab) {
      evict(residence);
    }
  }
}

void Pager::borrow(offload::Slab memory) {
  const std::scoped_lock lock(mutex_);
  const std::int64_t began = std::exchange(step_began_, tick_);
  const bool came_late = 4 * (std::exchange(recalled_at_, std::nullopt).value_or(began) - began) > 3 * (tick_ - began);
  if (came_late && loan_ == nullptr && !slabs_.empty()) {
    loan_ = &slabs_.emplace_back(std::move(memory));
  }
}

void Pager::recall(const at::Tensor& memory) {
  const std::scoped_lock lock(mutex_);
  if (!recalled_at_) {
    recalled_at_ = tick_;
    forecast_.record(kRecallMark);
  }
  if (loan_ != nullptr && loan_->bytes(0, 0).is_alias_of(memory)) {
    empty(*loan_);
    for (const offload::Fence& last_use : loan_->vacate()) {
      last_use.hold(rank_.device.current());
    }
    slabs_.remove_if([lent = std::exchange(loan_, nullptr)](const offload::Slab& slab) { return &slab == lent; });
  }
}

void Pager::add_slab(Purpose purpose, std::int64_t bytes) {
  if (bytes > 0) {
    adding_slab_ = true;
    const auto added = c10::make_scope_exit([this] { adding_slab_ = false; });
    at::Tensor block = rank_.memory.on_device(purpose, bytes, at::kByte);
    slabs_.emplace_back(std::move(block), offload::Fence(rank_.device.current()));
  }
}

} // namespace dt::runtime
