#pragma once

#include <functional>
#include <memory>
#include <string>

#include "comm/world.h"
#include "dt/config.h"
#include "offload/backend.h"
#include "offload/memory.h"

// These turn a Config into the lower layers' own options.
namespace dt::runtime {

/// The ranks and the device that an engine runs on. These are the real ones, and the planner has another kind.
class Platform {
 public:
  virtual ~Platform() = default;

  [[nodiscard]] virtual comm::World open_world() const { return {}; }
  /// Collective. It is the only code of the engine that knows which kinds of device there are. Throws InputError.
  [[nodiscard]] virtual offload::Backend open_backend(const Config& config, comm::World& world) const;
  /// Whether the run that the backend was opened for is on the CPU.
  [[nodiscard]] virtual bool is_cpu(const offload::Backend& backend) const { return backend.device.is_cpu(); }
  /// See Note [Memory gives way].
  [[nodiscard]] virtual bool gives_way() const { return true; }
  /// See MemoryOptions::overcommits.
  [[nodiscard]] virtual bool overcommits() const { return false; }
};

/// The function that gives each new engine its platform.
using PlatformChooser = std::unique_ptr<Platform> (*)();
[[nodiscard]] PlatformChooser& platform_chooser();

/// Prints a notice on rank 0, unless an earlier engine of the process has, as a plan's first one does.
void say_once(const comm::World& world, const std::string& text);

/// Checks the configuration, and makes the settings that hold for the whole process. Throws InputError.
const Config& adopt(const Config& config);

/// Fills in what was left to dt.
[[nodiscard]] Config resolve(Config config, const Platform& platform, const offload::Backend& backend);

/// `moves_saved_tensors` tells whether all that autograd saves can go to the host, as a script's can.
[[nodiscard]] offload::MemoryOptions memory_options(const Config& asked, const Config& resolved,
                                                    const comm::World& world, const Platform& platform,
                                                    std::function<bool()> moves_saved_tensors);

} // namespace dt::runtime
