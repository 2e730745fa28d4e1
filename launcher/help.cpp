#include "launcher/help.h"

#include <ostream>

#include "launcher/command_line.h"

namespace dt::launcher {

void print_help(std::ostream& out, std::span<const Program> programs) {
  out << R"(dt_launch starts a training run, with ZeRO sharding and host offload.

Usage:
  dt_launch PROGRAM [flags]                       one rank
  dt_launch --num_processes 2 PROGRAM [flags]     several ranks on this machine
  mpirun -np 2 dt_launch PROGRAM [flags]          each process is a rank
  dt_launch [flags] train.py [its arguments]      a Python script that was written for accelerate
  dt_launch [flags] -m MODULE [its arguments]     the same, as a module
  dt_launch [flags] ./my_trainer [its arguments]  a program of your own that embeds dt

Built-in programs (dt_launch PROGRAM --help shows the flags of one):
)";
  for (const Program& program : programs) {
    out << "  " << program.name << "  " << program.summary << '\n';
  }
  out << '\n'
      << describe_launcher_flags() << R"(
Runtime flags stand before the program, or after a built-in one. The other flags of `accelerate launch` stand before it.
Flags beat config files, which beat defaults.
Exit status: 0 done, 2 bad flags or input, 3 does not fit, anything else a failure while running.
)";
}

void print_help(std::ostream& out, const Program& program) {
  out << program.summary << "\n\nUsage: dt_launch " << program.name << " [flags]\n";
  for (const std::string& script : program.script_names) {
    out << "       dt_launch " << script << " [flags], where there is no such file\n";
  }
  out << program.describe_flags() << '\n' << describe_launcher_flags();
}

} // namespace dt::launcher
