#include "runtime/plan/trial.h"

#include <sched.h>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <deque>

#include "runtime/access.h"
#include "runtime/engine_impl.h"
#include "runtime/plan/child.h"
#include "simulator/simulator.h"
#include "simulator/timing.h"

namespace dt::runtime {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PhaseRecord, name, device_peak, largest_tensor, on_device, on_host, uploaded,
                                   disk_bytes, seconds)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Load, compute, launching, upload, download, collective)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Record, failure, out_of_memory, phases, on_disk, load, recomputed_input_bytes,
                                   product_bytes, frozen_bytes, trained_bytes, mastered_bytes, trained_elements,
                                   device_update_bytes, update_passes)

namespace {

using offload::Tier;

/// The last of them is steady, and follows a steady one.
constexpr int kStepsTraced = 3;

/// Runs a trial on the engine's new EngineImpl, and books what happens to the phase in which it does.
class Recorder {
 public:
  Recorder(Engine& engine, const PlanRequest& request, const Trial& trial, Record& record)
      : engine_(engine), impl_(*Access::impl(engine)), request_(request), trial_(trial), record_(record) {
    impl_.cache_sizer().follow({trial.setup.caches.begin(), trial.setup.caches.end()},
                               [this](const std::string& name, double times) { begin(name, times); });
    impl_.product_allowance().set(trial.setup.kept_products);
    last_ = read_meters();
    idle_host_bytes_ = impl_.rank().memory.ledger().total(Tier::Host);
  }

  void run() {
    const Choices& choices = trial_.setup.choices;
    Optimizer optimizer = request_.start(choices);
    count_models(Access::sharded(optimizer).rule());
    if (trial_.script.steps != Script::Steps::None) {
      look_ahead(/*timed=*/false);
    }
    if (trial_.script.steps == Script::Steps::One) {
      step(optimizer, 1, 0);
    } else if (trial_.script.steps == Script::Steps::Steady) {
      step(optimizer, 1, 0); // Teaches the pager the order, and leaves an update for the next to wait for.
      step(optimizer, std::min(accumulation(), 2), 1);
      look_ahead(/*timed=*/true);
    } else if (trial_.script.steps == Script::Steps::Traced) {
      trace(optimizer);
    }
    begin(name_, 0);
    updating_ = false;
    if (trial_.script.finish && request_.finish) {
      request_.finish(choices);
    }
    enter_phase(engine_, "saving", 0);
    count_saving();
    begin({}, 0);
  }

 private:
  struct Meters {
    double time = 0;
    std::int64_t disk_bytes = 0;
    sim::Counters counters;
  };

  [[nodiscard]] int accumulation() const { return impl_.config().gradient_accumulation_steps; }

  /// Each of the steps that it serves bears its part of the time.
  void look_ahead(bool timed) {
    if (request_.look_ahead) {
      enter_phase(engine_, kTrainingPhase, 0);
      const std::int64_t steps = request_.look_ahead(trial_.setup.choices);
      times_ = timed && steps > 0 ? 1.0 / static_cast<double>(steps) : 0;
    }
  }

  /// `times` is 1 for the step that is timed. Its last micro-batch stands for all but the first.
  void step(Optimizer& optimizer, int micro_batches, double times) {
    for (int index = 0; index < micro_batches; ++index) {
      enter_phase(engine_, kTrainingPhase, times * (index == 0 ? 1 : accumulation() - 1));
      const Meters before = last_;
      updating_ = false;
      engine_.backward(request_.loss(trial_.setup.choices));
      record_.load = load_between(before.counters, read_meters().counters);
      const auto [inputs, products] = impl_.product_allowance().take_totals();
      record_.recomputed_input_bytes = inputs;
      record_.product_bytes = products;
    }
    enter_phase(engine_, kTrainingPhase, times);
    static_cast<void>(optimizer.step_now());
    updating_ = true;
  }

  /// Without reading the meters, which would wait for the device where a real run does not.
  void trace(Optimizer& optimizer) {
    enter_phase(engine_, kTrainingPhase);
    for (int index = 0; index < kStepsTraced * accumulation(); ++index) {
      engine_.backward(request_.loss(trial_.setup.choices));
      static_cast<void>(optimizer.step());
    }
    impl_.trace().finish();
  }

  [[nodiscard]] Meters read_meters() const {
    const RankContext& rank = impl_.rank();
    if (!updating_) {
      offload::Fence(rank.device.current()).await();
    }
    const auto traffic = rank.memory.ledger().traffic();
    return {sim::host_time(), traffic.read + traffic.written, sim::counters()};
  }

  [[nodiscard]] Load load_between(sim::Counters before, sim::Counters after) const {
    const offload::Device& device = impl_.rank().device;
    const auto busy = [&](const c10::Stream& stream) {
      return after.busy_seconds[stream.id()] - before.busy_seconds[stream.id()];
    };
    return {
        .compute = busy(device.current()) + busy(device.conversion()),
        .launching = static_cast<double>(after.kernels - before.kernels) * sim::options().profile.launch_seconds,
        // Activations come back from the host on a stream of their own.
        .upload = std::max(busy(device.upload()), static_cast<double>(after.uploaded_bytes - before.uploaded_bytes) /
                                                      sim::options().profile.upload_bytes),
        .download = busy(device.download()),
        .collective = busy(device.collective())};
  }

  /// Closes the stretch of work before it.
  void begin(const std::string& name, double times) {
    const Meters now = read_meters();
    const std::int64_t peak = impl_.cache_sizer().take_peak().value_or(0);
    const std::int64_t largest_tensor = sim::take_largest_result();
    auto& ledger = impl_.rank().memory.ledger();
    const auto on_device = ledger.take_peak(Tier::Device);
    const auto on_host = ledger.take_peak(Tier::Host);
    const auto on_disk = ledger.take_peak(Tier::Disk);
    if (!name_.empty() &&
        (peak > 0 || on_host.total > idle_host_bytes_)) { // A phase in which nothing happens is left out.
      PhaseRecord& phase = open_phase();
      phase.device_peak = std::max(phase.device_peak, peak);
      phase.largest_tensor = std::max(phase.largest_tensor, largest_tensor);
      keep_larger(phase.on_device, on_device.holdings);
      keep_larger(phase.on_host, on_host.holdings);
      phase.uploaded += now.counters.uploaded_bytes - last_.counters.uploaded_bytes;
      phase.disk_bytes += times_ * static_cast<double>(now.disk_bytes - last_.disk_bytes);
      phase.seconds += times_ * (now.time - last_.time);
    }
    if (name == kTrainingPhase || record_.on_disk.empty()) {
      record_.on_disk = ledger.holdings(Tier::Disk);
    }
    if (name != name_) { // The last phase's cache is not this one's.
      impl_.cache_sizer().shrink();
      static_cast<void>(impl_.cache_sizer().take_peak());
      static_cast<void>(ledger.take_peak(Tier::Device));
    }
    name_ = name;
    times_ = times;
    last_ = read_meters();
  }

  static void keep_larger(Holdings& kept, const Holdings& other) {
    if (total(other) > total(kept)) {
      kept = other;
    }
  }

  PhaseRecord& open_phase() {
    const auto found = std::ranges::find(record_.phases, name_, &PhaseRecord::name);
    return found != record_.phases.end() ? *found : record_.phases.emplace_back(PhaseRecord{.name = name_});
  }

  void count_models(const UpdateRule& rule) {
    record_.device_update_bytes = rule.device_bytes_moved();
    record_.update_passes = rule.passes().count;
    for (Model& model : impl_.models()) {
      for (const Bucket& bucket : model.buckets()) {
        (bucket.trained ? record_.trained_bytes : record_.frozen_bytes) += bucket.format.bytes();
        record_.mastered_bytes += bucket.trained && rule.keeps_masters(bucket.dtype) ? bucket.bytes() : 0;
        record_.trained_elements += bucket.trained ? bucket.numel : 0;
        for (const Parameter& parameter : bucket.parameters) {
          if (bucket.trained) {
            largest_saved_ =
                std::max(largest_saved_, parameter.range.size() + (bucket.is_sharded() ? bucket.numel : 0));
          }
        }
      }
    }
  }

  /// Saving holds one tensor's fp32 masters at a time, and its whole bucket where the ranks gather that.
  void count_saving() const {
    static_cast<void>(impl_.rank().memory.ledger().add(Tier::Host, Purpose::WeightsBeingSaved, largest_saved_ * 4));
  }

  Engine& engine_;
  EngineImpl& impl_;
  const PlanRequest& request_;
  const Trial& trial_;
  Record& record_;
  std::int64_t largest_saved_ = 0;
  std::string name_;
  double times_ = 0;
  /// A real run does not wait for an update: it goes on beside the next micro-batch, and is booked with that.
  bool updating_ = false;
  std::int64_t idle_host_bytes_ = 0;
  Meters last_;
};

/// Never tidies up: the process ends next.
std::string run_trial(Engine& engine, const PlanRequest& request, const Trial& trial) {
  Record record;
  try {
    Access::impl(engine) = std::make_shared<EngineImpl>(trial.setup.config);
    Recorder(engine, request, trial, record).run();
  } catch (const c10::OutOfMemoryError& error) {
    record.failure = error.what_without_backtrace();
    record.out_of_memory = true;
  } catch (const c10::Error& error) {
    record.failure = error.what_without_backtrace();
  } catch (const std::exception& error) {
    record.failure = error.what();
  }
  return nlohmann::json(record).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::size_t core_count() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

} // namespace

// These bounds were fitted to the real allocator's figures for the full-size runs, which `bench/run stand_in` checks.
// Expandable segments could do with less, but only by waiting for the device and mapping pages anew in every block.
std::int64_t PhaseRecord::fragmentation(const HardwareBudget& hardware) const {
  if (gaps || !hardware.has_cuda()) {
    return gaps.value_or(0);
  }
  const std::int64_t activations = std::max<std::int64_t>(device_peak - total(on_device), 0);
  if (!hardware.fragments) {
    return std::min(activations / 4, 2 * largest_tensor);
  }
  // A fixed segment is also rounded up, which counts where there is one for each bucket.
  const std::int64_t in_buckets = total(on_device) - total(on_device, {Purpose::CachedWeights, Purpose::PagedWeights});
  return std::min(activations / 2, 4 * largest_tensor) + (in_buckets / 16);
}

const PhaseRecord* Record::phase(const std::string& name) const {
  const auto found = std::ranges::find(phases, name, &PhaseRecord::name);
  return found == phases.end() ? nullptr : &*found;
}

std::vector<Record> rehearse(Engine& engine, const PlanRequest& request, const std::vector<Trial>& trials) {
  std::vector<Record> records;
  std::deque<Child> running;
  while (records.size() < trials.size()) {
    const std::size_t next = records.size() + running.size();
    if (next < trials.size() && running.size() < core_count()) {
      running.push_back(Child::copy([&] { return run_trial(engine, request, trials[next]); }));
    } else {
      records.push_back(nlohmann::json::parse(running.front().answer()).get<Record>());
      running.pop_front();
    }
  }
  return records;
}

} // namespace dt::runtime
