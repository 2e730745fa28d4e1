#include "simulator/cuda/timeline.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

namespace dt::stand_in {
namespace {

struct Timeline {
  std::mutex mutex;
  double host = 0;
  std::map<const void*, double> streams;
  std::array<double, 2> links{};
};

Timeline& timeline() {
  static auto* const only = new Timeline; // Libraries wait for the GPU in their own destructors.
  return *only;
}

thread_local bool launches_kernels = false;

} // namespace

double end_of(const void* stream) {
  const std::scoped_lock lock(timeline().mutex);
  return std::max(timeline().streams[stream], timeline().host);
}

double end_of_all() {
  const std::scoped_lock lock(timeline().mutex);
  double last = timeline().host;
  for (const auto& [stream, end] : timeline().streams) {
    last = std::max(last, end);
  }
  return last;
}

void hold_stream(const void* stream, double until) {
  const std::scoped_lock lock(timeline().mutex);
  double& end = timeline().streams[stream];
  end = std::max(end, until);
}

void hold_host(double until) {
  const std::scoped_lock lock(timeline().mutex);
  timeline().host = std::max(timeline().host, launches_kernels ? until : 0);
}

/// `link` is 0 for an upload, 1 for a download, and -1 for a kernel.
extern "C" void dt_stand_in_issue(const void* stream, int link, double launch_seconds, double seconds) {
  const std::scoped_lock lock(timeline().mutex);
  launches_kernels = launches_kernels || link < 0;
  timeline().host += launch_seconds;
  double& end = timeline().streams[stream];
  end = std::max({end, timeline().host, link < 0 ? 0 : timeline().links.at(link)}) + seconds;
  if (link >= 0) {
    timeline().links.at(link) = end;
  }
}

/// Lets the program wait for the stream, and returns its time.
extern "C" double dt_stand_in_catch_up(const void* stream) {
  const double end = end_of(stream);
  hold_host(end);
  return end;
}

} // namespace dt::stand_in
