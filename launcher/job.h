#pragma once

#include <optional>

namespace dt::launcher {

/// A Job is what an MPI launcher has told this process through the environment, which can be read before MPI starts.
struct Job {
  /// Some launcher started this process as a rank.
  bool launched = false;
  /// Slurm's srun started this process.
  bool by_slurm = false;
  int rank = 0;
  /// Not every launcher tells the number of ranks.
  std::optional<int> size;
  int local_rank = 0;
  /// Only Open MPI's mpirun tells the number of ranks on this machine.
  std::optional<int> local_size;
  /// The user told mpirun how to bind ranks to cores, or not to.
  bool binding_chosen = false;

  [[nodiscard]] static Job from_environment();

  /// Leaves the job's shape in the environment, for the rehearsal: that process lacks MPI's variables, and must read
  /// the command line and the config files as this one did.
  void export_for_rehearsal() const;
  [[nodiscard]] static Job inherited();
};

} // namespace dt::launcher
