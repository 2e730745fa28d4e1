#pragma once

#include <iosfwd>
#include <span>

#include "base/program.h"

namespace dt::launcher {

void print_help(std::ostream& out, std::span<const Program> programs);
void print_help(std::ostream& out, const Program& program);

} // namespace dt::launcher
