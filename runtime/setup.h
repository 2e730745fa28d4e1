#pragma once

#include <string>

#include "comm/world.h"
#include "dt/config.h"
#include "offload/backend.h"
#include "offload/memory.h"

// From a Config to the lower layers' own options.
namespace dt::runtime {

/// The ranks that mpirun started, or in a rehearsal their stand-in.
[[nodiscard]] comm::World open_world();

/// Collective. It is the only code of the runtime that knows which kinds of device there are. Throws InputError.
[[nodiscard]] offload::Backend open_backend(const Config& config, comm::World& world);

/// Prints a notice on rank 0, unless an earlier engine of the process has, as a plan's first one does.
void say_once(const comm::World& world, const std::string& text);

/// Fills in what was left to dt.
[[nodiscard]] Config resolve(Config config, const offload::Backend& backend);

[[nodiscard]] offload::MemoryOptions memory_options(const Config& resolved, const comm::World& world);

} // namespace dt::runtime
