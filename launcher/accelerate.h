#pragma once

#include <boost/program_options/options_description.hpp>

#include <filesystem>

#include "launcher/choices.h"
#include "launcher/config_file.h"

namespace dt::launcher {

/// Adds each flag of `accelerate launch` that `flags` lacks.
void add_accelerate_flags(boost::program_options::options_description& flags);

/// Returns where accelerate looks for the user's default config.
[[nodiscard]] std::filesystem::path default_config_path();

/// Read the flags first: which blocks of the file count depends on them. A switch has the value "true".
///
/// Beside flags, these offer distributed_type, in lower case, and hostfile.
void read_accelerate_flags(Entries flags, Choices& choices);
void read_accelerate_file(const Entries& file, Choices& choices);

} // namespace dt::launcher
