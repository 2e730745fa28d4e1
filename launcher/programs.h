#pragma once

#include <span>
#include <string>

#include "base/program.h"

namespace dt::launcher {

/// Returns the built-in program that `name` stands for, or null if it is a file. Throws InputError otherwise.
[[nodiscard]] const Program* find_program(const std::string& name, std::span<const Program> programs);

/// Throws InputError if the file's permissions forbid running it.
void check_runnable(const std::string& file, bool by_python);

/// Returns a sentence that says what can be run.
[[nodiscard]] std::string list_programs(std::span<const Program> programs);

} // namespace dt::launcher
