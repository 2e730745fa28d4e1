#include "launcher/script_variables.h"

#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>

#include "base/environment.h"

namespace dt::launcher {
namespace {

/// A number that the launcher does not know is left for the Python package, which learns it when the ranks connect.
void export_number(const char* name, std::optional<int> number) {
  if (number) {
    ::setenv(name, std::to_string(*number).c_str(), 1);
  } else {
    ::unsetenv(name);
  }
}

} // namespace

void export_script_variables(const CommandLine& line, const Job& job) {
  const std::optional<int> size = job.launched ? job.size : 1;
  const std::optional<int> local_size = job.launched ? job.local_size : 1;
  const int rank = job.launched ? job.rank : 0;
  export_number("RANK", rank);
  export_number("ROLE_RANK", rank);
  export_number("WORLD_SIZE", size);
  export_number("ROLE_WORLD_SIZE", size);
  export_number("LOCAL_RANK", job.by_slurm && job.launched ? environment_number({"SLURM_LOCALID"}) : job.local_rank);
  export_number("LOCAL_WORLD_SIZE", local_size);
  const bool one_machine = size && size == local_size;
  export_number("GROUP_RANK", one_machine ? 0 : environment_number({"SLURM_NODEID"}));
  // The ranks are connected over MPI, so nothing listens there. Scripts still insist on an address.
  ::setenv("MASTER_ADDR", "127.0.0.1", /*replace=*/0);
  ::setenv("MASTER_PORT", "29500", /*replace=*/0);
  // Lightning and others learn from this that the ranks are running already, and start none of their own.
  ::setenv("TORCHELASTIC_RUN_ID", "none", /*replace=*/0);

  for (const auto& [setting, variable] : {std::pair{"mixed_precision", "ACCELERATE_MIXED_PRECISION"},
                                          {"gradient_accumulation_steps", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"}}) {
    if (const auto given = line.settings.find(setting); given != line.settings.end()) {
      ::setenv(variable, given->second.c_str(), 1);
    }
  }
  // The Python package asks the launcher to check a DeepSpeed config that a script reads. An installed launcher must be
  // started through the program that finds LibTorch for it.
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe");
  const std::filesystem::path prefix = self.parent_path().parent_path().parent_path();
  ::setenv("DT_LAUNCHER", (self == prefix / "libexec/dt/dt_launch" ? prefix / "bin/dt_launch" : self).c_str(), 1);
  if (const auto device = line.settings.find("device"); device != line.settings.end() && device->second == "cpu") {
    ::setenv("ACCELERATE_USE_CPU", "true", 1);
  }
}

} // namespace dt::launcher
