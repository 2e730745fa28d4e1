#pragma once

#include "launcher/command_line.h"
#include "launcher/job.h"

namespace dt::launcher {

/// Exports what `torchrun` and `accelerate launch` would, for a program that is not built in.
void export_script_variables(const CommandLine& line, const Job& job);

} // namespace dt::launcher
