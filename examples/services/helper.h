#pragma once

#include <nlohmann/json_fwd.hpp>

#include <chrono>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/process.h"

namespace dt::examples {

/// What a service or its client did wrong, as the middle of a sentence.
class ServiceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A service may take DT_SERVICE_TIMEOUT seconds to answer, or 60 if that is not set.
[[nodiscard]] std::chrono::duration<double> service_timeout();

/// Whether HF_HUB_OFFLINE forbids reaching the Hub.
[[nodiscard]] bool hub_is_offline();

/// A process that runs client.py on one request. It ends with this object, or with the program.
///
/// Every call throws ServiceError if the client reports an error, or has ended without a word.
class Helper {
 public:
  /// `module` is the Python package that the request needs. With `shows_progress` it shares standard error.
  Helper(const char* module, const nlohmann::json& request, bool shows_progress = false);
  ~Helper();
  Helper(const Helper&) = delete;
  Helper& operator=(const Helper&) = delete;

  /// It never waits: what the client has not yet taken is kept, up to a limit.
  void send(const nlohmann::json& message);
  /// Tells the client, once it has taken all that was sent, that no more follows.
  void close_input() { closing_ = true; }

  /// Returns the next reply, or null if there is none yet.
  [[nodiscard]] nlohmann::json poll();
  /// Waits for the next reply. Throws if it takes longer than `limit`.
  [[nodiscard]] nlohmann::json wait(std::chrono::duration<double> limit);
  /// Waits for the next reply, however long a transfer takes. Throws once no data has moved for a long while.
  [[nodiscard]] nlohmann::json wait_for_transfer();

 private:
  void flush();
  [[nodiscard]] nlohmann::json poll_for(std::chrono::duration<double> limit);

  Descriptor socket_;
  std::optional<Process> process_;
  std::string unsent_;
  std::string received_;
  bool closing_ = false;
};

/// Returns the text of client.py.
[[nodiscard]] std::string_view client_script();

} // namespace dt::examples
