// The dry run of a script. There is nothing to search, since memory gives way as it would in the real run. So this only
// watches, and where nothing is left to give way it lifts the budget, to learn how much would do.

#include <c10/core/CachingDeviceAllocator.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <mutex>

#include "dt/errors.h"
#include "dt/interop.h"
#include "runtime/access.h"
#include "runtime/engine_impl.h"
#include "runtime/plan/estimate.h"
#include "runtime/plan/report.h"
#include "runtime/plan/script_platform.h"
#include "simulator/cuda_card.h"

namespace dt::runtime {
namespace {

/// Past its budget the allocator never frees a gap, so this part of the tensors' bytes stands for the gaps.
constexpr std::int64_t kGapsDivisor = 8;

/// What the process holds that is no mapped file. The kernel keeps no peak of it.
std::int64_t anonymous_bytes() {
  std::int64_t size = 0;
  std::int64_t resident = 0;
  std::int64_t shared = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> shared;
  return (resident - shared) * ::sysconf(_SC_PAGESIZE);
}

/// It outlasts the engine, which a script may make anew with other settings.
class ScriptWatcher {
 public:
  static ScriptWatcher& get() {
    static auto* const only = new ScriptWatcher;
    return *only;
  }

  void watch(offload::Backend& backend) {
    lift_budget_ = backend.lift_budget;
    if (is_past_budget_) {
      lift_budget_();
    }
    backend.observe([this, device = backend.device, gaps = backend.counts_gaps] { look_at_allocator(device, gaps); });
  }

  /// Books what has happened since the last call to the phase that ends.
  void enter(EngineImpl& impl, const std::string& name) {
    offload::Ledger& ledger = impl.rank().memory.ledger();
    const auto found = std::ranges::find(record_.phases, name_, &PhaseRecord::name);
    PhaseRecord& phase =
        found != record_.phases.end() ? *found : record_.phases.emplace_back(PhaseRecord{.name = name_});
    for (const auto& [kept, tier] :
         {std::pair{&phase.on_device, offload::Tier::Device}, {&phase.on_host, offload::Tier::Host}}) {
      if (auto peak = ledger.take_peak(tier); peak.total > total(*kept)) {
        *kept = std::move(peak.holdings);
      }
    }
    const std::scoped_lock lock(mutex_);
    const std::int64_t reserved = std::max(phase.device_peak + phase.gaps.value_or(0), std::exchange(reserved_, 0));
    phase.device_peak = std::max({phase.device_peak, std::exchange(allocated_, 0), total(phase.on_device)});
    phase.gaps = std::max<std::int64_t>(reserved - phase.device_peak, 0);
    process_bytes_ = std::max(process_bytes_, anonymous_bytes());

    const Work now = work_so_far(impl);
    Work& sum = work_[name_];
    for (std::size_t part = 0; part < now.size(); ++part) {
      sum.at(part) += std::max(now.at(part) - last_.at(part), 0.0);
    }
    last_ = now;
    name_ = name;
  }

  void count_step(EngineImpl& impl) {
    enter(impl, name_);
    last_step_ = std::exchange(work_[kTrainingPhase], {});
    record_.on_disk = impl.rank().memory.ledger().holdings(offload::Tier::Disk);
  }

  [[nodiscard]] Plan finish(EngineImpl& impl) {
    enter(impl, name_);
    if (record_.phase(kTrainingPhase) == nullptr) {
      throw InputError("the dry run has seen no training.");
    }
    work_[kTrainingPhase] = last_step_;
    Question question{.hardware = HardwareBudget::measure(impl.rank(), impl.config()), .asked = impl.asked()};
    HardwareBudget& hardware = question.hardware;
    hardware.card = profile_of(impl).name;
    hardware.device_bytes = impl.asked().device_memory.value_or(profile_of(impl).capacity);
    hardware.process_bytes = process_bytes_;
    hardware.is_script = true;
    question.free_disk = std::numeric_limits<std::int64_t>::max(); // The engine has taken its room already.
    model_times(impl, hardware);

    Verdict verdict;
    verdict.record = record_;
    verdict.setup.config = impl.config();
    verdict.setup.config.gradient_accumulation_steps = 1; // The load is that of a whole step.
    agree_on_peaks(impl.rank(), verdict.record);
    const Needs needs = needs_of(hardware, verdict.record);
    verdict.fits = needs.device <= hardware.usable_device_bytes() && needs.host <= hardware.usable_host_bytes();
    return {.fits = verdict.fits,
            .trained_elements = record_.trained_elements,
            .summary = summarize(question, verdict),
            .json = to_json(question, verdict)};
  }

 private:
  /// The seconds for which each part has been at work, and those that the GPU's streams have taken together.
  enum Part : std::uint8_t { Computing, Launching, Uploading, Downloading, Reading, Elapsed, kParts };
  using Work = std::array<double, kParts>;

  static const sim::Profile& profile_of(const EngineImpl& impl) {
    return impl.config().card.empty() ? sim::profiles().front() : sim::profile_named(impl.config().card);
  }

  static Work work_so_far(const EngineImpl& impl) {
    const sim::Profile& card = profile_of(impl);
    const sim::CudaLoad load = sim::cuda_load();
    const auto traffic = impl.rank().memory.ledger().traffic();
    return {load.kernel_seconds,
            static_cast<double>(load.kernels) * card.launch_seconds,
            static_cast<double>(load.uploaded_bytes) / card.upload_bytes,
            static_cast<double>(load.downloaded_bytes) / card.download_bytes,
            static_cast<double>(traffic.read + traffic.written) / card.disk_bytes,
            sim::cuda_seconds()};
  }

  void look_at_allocator(c10::Device device, bool counts_gaps) {
    const auto stats = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
    const std::int64_t allocated = stats.allocated_bytes[0].current;
    const std::scoped_lock lock(mutex_);
    allocated_ = std::max(allocated_, allocated);
    const std::int64_t gaps = is_past_budget_ ? allocated / kGapsDivisor : stats.reserved_bytes[0].current - allocated;
    // The allocation that passed the budget has shown that this much is too little.
    const std::int64_t least = std::exchange(has_just_passed_, false) ? stats.reserved_bytes[0].current : 0;
    reserved_ = std::max(reserved_, counts_gaps ? std::max(allocated + gaps, least) : allocated);
  }

  offload::Answer pass_budget(std::int64_t bytes) {
    if (bytes == 0 || std::exchange(is_past_budget_, true)) {
      return offload::Answer::NothingLeft;
    }
    has_just_passed_ = true;
    lift_budget_();
    return offload::Answer::Freed;
  }

  /// The disk is taken to work wholly beside the GPU, and the host's update beside nothing.
  void model_times(EngineImpl& impl, const HardwareBudget& hardware) {
    for (Model& model : impl.models()) {
      for (const Bucket& bucket : model.buckets()) {
        record_.trained_elements += bucket.trained ? bucket.numel : 0;
      }
    }
    record_.load = {last_step_[Computing], last_step_[Launching], last_step_[Uploading], last_step_[Downloading]};
    const bool host_updates = impl.config().offload_optimizer_device != Offload::None;
    const double update = host_update_seconds(hardware, record_) / (impl.config().zero_stage > 0 ? hardware.ranks : 1);
    for (PhaseRecord& phase : record_.phases) {
      phase.disk_bytes = work_[phase.name][Reading] * profile_of(impl).disk_bytes;
      phase.seconds = std::ranges::max(work_[phase.name]) + (phase.name == kTrainingPhase && host_updates ? update : 0);
    }
  }

  /// Ranks may have seen different phases, so another rank's larger peak is booked to training.
  static void agree_on_peaks(const RankContext& rank, Record& record) {
    std::array<double, 1> peak{};
    for (const PhaseRecord& phase : record.phases) {
      peak[0] = std::max(peak[0], static_cast<double>(phase.device_peak + phase.gaps.value_or(0)));
    }
    const double own = peak[0];
    rank.sequencer.together("ending the dry run", [&] { rank.world.all_reduce(peak, comm::Combine::Max); });
    if (peak[0] > own) {
      PhaseRecord& training = *std::ranges::find(record.phases, std::string(kTrainingPhase), &PhaseRecord::name);
      training.device_peak = static_cast<std::int64_t>(peak[0]) - training.gaps.value_or(0);
    }
  }

  /// It is older than any engine's, and so is asked last.
  offload::Relief last_resort_{[this](std::int64_t bytes) { return pass_budget(bytes); }};
  std::function<void()> lift_budget_;
  std::mutex mutex_;
  bool is_past_budget_ = false;
  bool has_just_passed_ = false;
  std::int64_t allocated_ = 0;
  std::int64_t reserved_ = 0;
  std::int64_t process_bytes_ = 0;
  std::string name_ = "loading";
  Record record_;
  Work last_{};
  Work last_step_{};
  std::map<std::string, Work> work_;
};

class ScriptPlatform final : public Platform {
 public:
  [[nodiscard]] offload::Backend open_backend(const Config& config, comm::World& world) const override {
    ::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); // Host memory is only address space, unless a byte of a page is touched.
    offload::Backend backend = Platform::open_backend(config, world);
    backend.access = [](c10::function_ref<void()>) {};
    ScriptWatcher::get().watch(backend);
    return backend;
  }

  [[nodiscard]] bool overcommits() const override { return true; }
};

} // namespace

std::unique_ptr<Platform> script_platform() {
  return std::make_unique<ScriptPlatform>();
}

} // namespace dt::runtime

namespace dt::interop {

void see_phase(Engine& engine, const std::string& name) {
  runtime::ScriptWatcher::get().enter(*runtime::Access::impl(engine), name);
}

void see_step(Engine& engine) {
  runtime::ScriptWatcher::get().count_step(*runtime::Access::impl(engine));
}

Plan end_dry_run(Engine& engine) {
  return runtime::ScriptWatcher::get().finish(*runtime::Access::impl(engine));
}

} // namespace dt::interop
