#include "runtime/job/trace_file.h"

#include <cerrno>
#include <iostream>
#include <system_error>
#include <utility>
#include <vector>

#include "dt/errors.h"
#include "dt/rehearsal.h"

namespace dt::runtime {
namespace {

/// Enough to show the steady step, and few enough for a viewer to open.
constexpr int kStepsTraced = 10;

/// A dry run takes no steps but those of its rehearsal.
bool is_written_here(const std::filesystem::path& path) {
  return !path.empty() && rehearsing() == dry_run();
}

} // namespace

TraceFile::TraceFile(const RankContext& rank, std::filesystem::path path)
    : rank_(rank), path_(std::move(path)), phase_(is_written_here(path_) ? Phase::Waiting : Phase::Done) {
  if (!path_.empty() && rank_.world.rank() == 0) {
    std::error_code ignored; // Opening the file says what is wrong.
    std::filesystem::create_directories(path_.parent_path(), ignored);
    file_.open(path_, phase_ == Phase::Done ? std::ios::app : std::ios::trunc); // A bad path is refused either way.
    if (!file_) {
      throw InputError("--trace cannot write " + path_.string() + ": " + std::generic_category().message(errno) +
                       ". Name a file in a folder that you can write to.");
    }
  }
}

void TraceFile::before_backward() {
  if (phase_ == Phase::Waiting) {
    rank_.device.synchronize();
    // Together, so that the timelines of all ranks and threads share their zero.
    const offload::HostClock& clock = rank_.device.clock();
    rank_.sequencer.together("starting the trace", [&, now = clock.now()] { clock.reach(now); });
    rank_.timeline.start();
    phase_ = Phase::Recording;
  }
}

void TraceFile::after_step() {
  if (phase_ == Phase::Recording && ++steps_ == kStepsTraced) {
    finish();
  }
}

void TraceFile::finish() {
  if (std::exchange(phase_, Phase::Done) == Phase::Done) {
    return;
  }
  rank_.worker.finish_all();
  const std::string own = rank_.timeline.stop(rank_.world.rank());
  std::vector<std::string> all{own};
  if (!rehearsing()) { // There the other ranks are stand-ins, which do nothing.
    rank_.sequencer.together("writing the trace", [&] { all = rank_.world.all_gather_text(own); });
  }
  if (!file_.is_open()) {
    return;
  }
  file_ << R"({"otherData": {"dt_trace_version": 1}, "traceEvents": [)";
  for (const std::string& events : all) {
    file_ << (&events == all.data() ? "\n" : ",\n") << events;
  }
  file_ << "\n]}\n";
  file_.close();
  if (!file_) {
    std::cerr << "dt: the trace could not be written to " << path_.string() << "; the run goes on.\n";
  }
}

} // namespace dt::runtime
