#include "examples/training/signals.h"

#include <atomic>
#include <utility>

namespace dt::examples {
namespace {

// A handler can reach nothing else.
std::atomic<int> saves_asked = 0;
std::atomic<int> stop_asked = 0;

void note(int signal) {
  if (signal == SIGUSR1) {
    ++saves_asked;
  } else {
    stop_asked = signal;
  }
}

} // namespace

Signals::Signals() {
  saves_asked = 0;
  stop_asked = 0;
  install(SIGUSR1, 0);
}

Signals::~Signals() {
  allow_stops();
  uninstall(SIGUSR1);
}

void Signals::install(int signal, int flags) {
  struct sigaction action{};
  action.sa_handler = note;
  action.sa_flags = SA_RESTART | flags;
  ::sigaction(signal, &action, &previous_[signal]);
}

void Signals::uninstall(int signal) {
  if (const auto previous = previous_.extract(signal)) {
    ::sigaction(signal, &previous.mapped(), nullptr);
  }
}

void Signals::delay_stops() {
  install(SIGINT, static_cast<int>(SA_RESETHAND));
  install(SIGTERM, 0); // One request may come as several: from the scheduler, and again from a launcher.
  struct sigaction hang_up{};
  ::sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) { // Under nohup it stays ignored.
    install(SIGHUP, 0);
  }
}

void Signals::allow_stops() {
  uninstall(SIGINT);
  uninstall(SIGTERM);
  uninstall(SIGHUP);
}

bool Signals::stop_is_asked(Engine& engine) {
  return engine.all_reduce({1.0 * stop_asked}, Reduction::Max)[0] > 0;
}

// Saves are counted, so that one signal that reaches two ranks in different steps is answered once.
Signals::Request Signals::agree(Engine& engine) {
  const auto most = engine.all_reduce({1.0 * saves_asked, 1.0 * stop_asked}, Reduction::Max);
  const auto saves = static_cast<int>(most[0]);
  const auto stop = static_cast<int>(most[1]);
  return {.save = std::exchange(saves_answered_, saves) < saves || stop != 0, .stop = stop};
}

} // namespace dt::examples
