#include "runtime/job/trace_file.h"

#include <cerrno>
#include <iostream>
#include <system_error>
#include <utility>
#include <vector>

#include "dt/errors.h"

namespace dt::runtime {
namespace {

/// This many steps show the steady one, and still make a file that a viewer opens.
constexpr int kStepsTraced = 10;

} // namespace

TraceFile::TraceFile(const RankContext& rank, std::filesystem::path path)
    : rank_(rank), path_(std::move(path)), phase_(path_.empty() ? Phase::Done : Phase::Waiting) {
  if (!path_.empty() && rank_.world.rank() == 0) {
    std::error_code ignored; // Opening the file says what is wrong.
    std::filesystem::create_directories(path_.parent_path(), ignored);
    if (!std::ofstream(path_, std::ios::app)) { // An engine that takes no step leaves what the file holds.
      throw InputError("--trace cannot write " + path_.string() + ": " + std::generic_category().message(errno) +
                       ". Name a file in a folder that you can write to.");
    }
  }
}

void TraceFile::before_backward() {
  if (phase_ == Phase::Waiting) {
    rank_.device.synchronize();
    // The ranks start together, so that the timelines of all ranks and threads share their zero.
    const offload::HostClock& clock = rank_.device.clock();
    rank_.sequencer.together("starting the trace", [&, now = clock.now()] { clock.reach(now); });
    if (rank_.world.rank() == 0) {
      file_.open(path_);
    }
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
  if (std::exchange(phase_, Phase::Done) != Phase::Recording) {
    return;
  }
  rank_.worker.finish_all();
  const std::string own = rank_.timeline.stop(rank_.world.rank());
  std::vector<std::string> all{own};
  if (rank_.world.has_peers()) {
    rank_.sequencer.together("writing the trace", [&] { all = rank_.world.all_gather_text(own); });
  }
  if (rank_.world.rank() != 0) {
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
