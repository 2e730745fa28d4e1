#pragma once

#include "launcher/command_line.h"

namespace dt::launcher {

/// Comes before any rank of a script's dry run starts. Shuts this process in its sandbox, and decides which GPU the run
/// is for: the one that the flags describe, or else this machine's. Throws InputError.
void prepare_dry_run(const CommandLine& line, const Job& job);

/// Makes the Python that this process becomes load the CUDA stand-in, if it is to have a simulated GPU. The settings
/// must have been exported.
void export_simulated_card(const CommandLine& line, const Job& job);

} // namespace dt::launcher
