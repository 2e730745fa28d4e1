#include "examples/support/console.h"

#include <fmt/format.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <utility>

namespace dt::examples {
namespace {

// Returns to the start of the line and clears it.
constexpr std::string_view kErase = "\r\033[K";

bool output_is_terminal() {
  // mpirun gives each rank a pseudo-terminal, even when its own output goes to a file. Where dt_launch has
  // started mpirun, it says which it is.
  const char* told = std::getenv("DT_LAUNCH_TERMINAL");
  return isatty(STDOUT_FILENO) != 0 &&
         (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr || (told != nullptr && std::string_view(told) == "1"));
}

std::string format_time(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  return whole >= 3600 ? fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60)
                       : fmt::format("{}:{:02}", whole / 60, whole % 60);
}

} // namespace

Console::Console(int rank) : speaks_(rank == 0), terminal_(output_is_terminal()) {}

Console::~Console() {
  if (status_shown_) {
    std::cout << '\n' << std::flush;
  }
}

void Console::say(std::string_view line) {
  if (speaks_) {
    std::cout << (std::exchange(status_shown_, false) ? kErase : "") << line << '\n' << std::flush;
  }
}

void Console::show_status(std::string_view line, bool final) {
  if (final || !terminal_) {
    say(line);
  } else if (speaks_) {
    // Wrapping is off meanwhile, since only the last row of a wrapped line could be erased.
    std::cout << kErase << "\033[?7l" << line << "\033[?7h" << std::flush;
    status_shown_ = true;
  }
}

Progress::Progress(Console& console, std::string label, std::int64_t total, std::string unit, std::int64_t done_before)
    : console_(console), label_(std::move(label)), total_(total), unit_(std::move(unit)), done_before_(done_before) {}

void Progress::update(std::int64_t done, std::string_view details) {
  using namespace std::chrono_literals;
  constexpr std::int64_t kWidth = 16;
  const auto now = Clock::now();
  const bool final = done == total_;
  if (!final && now - shown_ < (console_.terminal_ ? 100ms : 5000ms)) {
    return;
  }
  shown_ = now;
  const double elapsed = std::chrono::duration<double>(now - start_).count();
  const double each = elapsed / static_cast<double>(done - done_before_);
  const std::string speed = each < 1 ? fmt::format("{:.1f} {}s/s", 1 / each, unit_) //
                                     : fmt::format("{:.2f} s/{}", each, unit_);
  const std::string time = final ? "took " + format_time(elapsed) //
                                 : format_time(each * static_cast<double>(total_ - done)) + " left";
  console_.show_status(fmt::format("{} [{:-<{}}] {}/{}  {}{}{}  {}", label_, std::string(kWidth * done / total_, '#'),
                                   kWidth, done, total_, details, details.empty() ? "" : "  ", speed, time),
                       final);
}

} // namespace dt::examples
