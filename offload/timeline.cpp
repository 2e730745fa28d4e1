#include "offload/timeline.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

namespace dt::offload {
namespace {

constexpr std::array kLaneNames{"compute",    "upload",     "download",    "collective", "host worker",
                                "host waits", "disk reads", "disk writes", "conversions"};

/// LibTorch renamed the flag.
template <typename Flag = c10::EventFlag>
Flag timing_flag() {
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;
  }
}

} // namespace

void Timeline::start() {
  device_.synchronize();
  origin_ = mark(device_.current());
  recording_ = true;
}

Timeline::Span Timeline::span(Lane lane, const std::string& name, std::optional<c10::Stream> stream) {
  if (!recording_) {
    return nullptr;
  }
  return {nullptr, [this, stream, record = Record{lane, name, mark(stream), {}}](void*) mutable {
            try {
              record.end = mark(stream);
              const std::scoped_lock lock(mutex_);
              if (recording_) {
                records_.push_back(std::move(record));
              }
            } catch (const c10::Error&) { // NOLINT(bugprone-empty-catch): the work itself reports a failed device.
            }
          }};
}

Timeline::Mark Timeline::mark(const std::optional<c10::Stream>& stream) const {
  Mark result{.host_time = device_.clock().now()};
  if (stream && !stream->device().is_cpu()) {
    result.event = std::make_shared<c10::Event>(stream->device_type(), timing_flag());
    result.event->record(*stream);
  }
  return result;
}

double Timeline::microseconds(const Mark& mark) const {
  return mark.event ? origin_.event->elapsedTime(*mark.event) * 1e3 : (mark.host_time - origin_.host_time) * 1e6;
}

std::string Timeline::stop(int rank) {
  std::vector<Record> records;
  {
    const std::scoped_lock lock(mutex_);
    recording_ = false;
    records.swap(records_);
  }
  device_.synchronize();
  std::string text;
  const auto add = [&](const char* phase, const std::string& name, std::size_t lane, nlohmann::json event) {
    event.update({{"ph", phase}, {"name", name}, {"pid", rank + 1}, {"tid", ((rank + 1) * 100) + lane}});
    text.append(text.empty() ? "" : ",\n").append(event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  };
  add("M", "process_name", 0, {{"args", {{"name", "rank " + std::to_string(rank)}}}});
  for (std::size_t lane = 0; lane < kLaneNames.size(); ++lane) {
    const auto row = static_cast<Lane>(lane);
    if (row < Lane::DiskRead || std::ranges::find(records, row, &Record::lane) != records.end()) {
      add("M", "thread_name", lane, {{"args", {{"name", kLaneNames.at(lane)}}}});
    }
  }
  for (const Record& record : records) {
    const auto lane = static_cast<std::size_t>(record.lane);
    const double begin = microseconds(record.begin);
    add("X", record.name, lane,
        {{"cat", kLaneNames.at(lane)}, {"ts", begin}, {"dur", microseconds(record.end) - begin}});
  }
  return text;
}

} // namespace dt::offload
