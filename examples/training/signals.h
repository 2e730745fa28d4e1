#pragma once

#include <csignal>
#include <map>

#include "dt/engine.h"

namespace dt::examples {

/// Turns signals into requests that the loop answers between steps. SIGUSR1 asks for a checkpoint.
class Signals {
 public:
  struct Request {
    bool save = false;
    /// This is the signal that asks to stop, or 0.
    int stop = 0;
  };

  Signals();
  /// Puts back the handlers that were there before.
  ~Signals();
  Signals(const Signals&) = delete;
  Signals& operator=(const Signals&) = delete;

  /// From now on SIGINT, SIGTERM and SIGHUP ask for a checkpoint and a stop. A second SIGINT ends the process.
  void delay_stops();
  /// They end the process at once again.
  void allow_stops();

  /// Collective. Gives what any rank has been asked since the last call.
  [[nodiscard]] Request agree(Engine& engine);
  /// Collective. Says whether agree() will ask for a stop.
  [[nodiscard]] static bool stop_is_asked(Engine& engine);

 private:
  void install(int signal, int flags);
  void uninstall(int signal);

  std::map<int, struct sigaction> previous_;
  int saves_answered_ = 0;
};

} // namespace dt::examples
