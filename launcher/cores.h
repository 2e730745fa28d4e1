#pragma once

#include <set>
#include <vector>

#include "launcher/job.h"

namespace dt::launcher {

/// Hardware threads, by the numbers that Linux gives them.
using Cpus = std::set<int>;

/// A share says where a rank runs, and on how many threads it computes.
struct Share {
  Cpus cpus;
  int threads = 1;
};

/// Cuts `cores`, in which neighbours are near each other, into equal runs. With more ranks than cores, all share all.
[[nodiscard]] Share share_of(const std::vector<Cpus>& cores, int local_rank, int local_size);

/// Finds this rank's share of the machine. Under a binding that the user chose, `cpus` is that binding.
[[nodiscard]] Share find_share(const Job& job);

/// Returns where the process was allowed to run before any library was loaded.
[[nodiscard]] Cpus initial_cpus();

/// Returns where the calling thread may run now.
[[nodiscard]] Cpus current_cpus();

/// Binds the calling thread, and so the threads and programs that it starts. Returns the binding that it then has.
Cpus bind_to(const Cpus& cpus);

} // namespace dt::launcher
