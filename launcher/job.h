#pragma once

#include <optional>

namespace dt::launcher {

/// What an MPI launcher has told this process through the environment, which can be read before MPI starts.
struct Job {
  /// Some launcher started this process as a rank.
  bool launched = false;
  /// That launcher is Slurm's srun.
  bool by_slurm = false;
  int rank = 0;
  /// Not every launcher tells.
  std::optional<int> size;
  int local_rank = 0;
  /// Known under Open MPI's mpirun alone.
  std::optional<int> local_size;
  /// The user told mpirun how to bind ranks to cores, or not to.
  bool binding_chosen = false;

  [[nodiscard]] static Job from_environment();

  /// Leaves the job's shape in the environment, for the rehearsal: that process lacks MPI's variables, and must read
  /// the command line and the config files as this one did.
  void bequeath() const;
  [[nodiscard]] static Job inherited();
};

} // namespace dt::launcher
