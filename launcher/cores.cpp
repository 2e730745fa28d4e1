#include "launcher/cores.h"

#include <hwloc.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <memory>
#include <string>

#include "base/environment.h"

namespace dt::launcher {
namespace {

/// Linux supports 8192 processors, and a cpu_set_t holds 1024.
using Mask = std::array<cpu_set_t, 8>;
constexpr int kMaskBits = 8 * sizeof(Mask);

// With OMP_PROC_BIND set, OpenMP pins the process to one core as it is loaded. Only .preinit_array runs before that.
Mask initial_mask;

void record_initial_mask() {
  ::sched_getaffinity(0, sizeof(Mask), initial_mask.data());
}

[[gnu::used, gnu::section(".preinit_array")]] constexpr void (*kRecordInitialMask)() = record_initial_mask;

Cpus cpus_in(const Mask& mask) {
  Cpus cpus;
  for (int cpu = 0; cpu < kMaskBits; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(Mask), mask.data())) {
      cpus.insert(cpu);
    }
  }
  return cpus;
}

/// Returns an empty set if the process cannot be seen.
Cpus cpus_of(pid_t process) {
  Mask mask{};
  ::sched_getaffinity(process, sizeof(Mask), mask.data());
  return cpus_in(mask);
}

/// Returns where mpirun, or its daemon on this machine, may run: what a cpuset or taskset leaves to the whole job.
Cpus cpus_of_job() {
  // mpirun makes each rank the leader of a process group, so this looks past a wrapper script.
  std::ifstream status("/proc/" + std::to_string(::getpgrp()) + "/status");
  for (std::string key; status >> key;) {
    if (pid_t parent = 0; key == "PPid:" && status >> parent && parent > 0) {
      return cpus_of(parent);
    }
  }
  return {};
}

/// Groups `cpus` by core, in the order of the machine's sockets and caches.
std::vector<Cpus> cores_of(const Cpus& cpus) {
  std::vector<Cpus> cores;
  hwloc_topology_t raw = nullptr;
  if (::hwloc_topology_init(&raw) != 0) {
    return cores;
  }
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> topology(raw, ::hwloc_topology_destroy);
  if (::hwloc_topology_load(topology.get()) != 0) {
    return cores;
  }
  const hwloc_obj* last_core = nullptr;
  for (hwloc_obj_t cpu = nullptr; (cpu = ::hwloc_get_next_obj_by_type(raw, HWLOC_OBJ_PU, cpu)) != nullptr;) {
    if (cpus.contains(static_cast<int>(cpu->os_index))) {
      const hwloc_obj* core = ::hwloc_get_ancestor_obj_by_type(raw, HWLOC_OBJ_CORE, cpu);
      if (core == nullptr || core != last_core) {
        cores.emplace_back();
      }
      cores.back().insert(static_cast<int>(cpu->os_index));
      last_core = core;
    }
  }
  return cores;
}

/// Returns the cores' worth of time that a container is given, as by `docker run --cpus`.
int core_quota() {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>((quota + period - 1) / period) : std::numeric_limits<int>::max();
}

} // namespace

Share share_of(const std::vector<Cpus>& cores, int local_rank, int local_size) {
  const int count = static_cast<int>(cores.size());
  const bool crowded = local_size > count;
  const int begin = crowded ? 0 : local_rank * count / local_size;
  const int end = crowded ? count : (local_rank + 1) * count / local_size;
  // Every rank gets as many threads, since the slowest sets the pace of all.
  Share share{.threads = std::max(1, count / local_size)};
  for (int core = begin; core < end; ++core) {
    share.cpus.insert(cores[core].begin(), cores[core].end());
  }
  return share;
}

Share find_share(const Job& job) {
  const Cpus own = initial_cpus();
  const Cpus shared = job.local_size ? cpus_of_job() : Cpus();
  const int ranks = std::max(1, job.local_size.value_or(1));
  Share share = share_of(cores_of(shared.empty() ? own : shared), std::clamp(job.local_rank, 0, ranks - 1), ranks);
  if (shared.empty() || share.cpus.empty() || job.binding_chosen) {
    share.cpus = own;
    share.threads = std::min(share.threads, static_cast<int>(cores_of(own).size()));
  }
  // Where Slurm does not bind its tasks, each sees all of the machine's cores.
  if (const auto granted = environment_number({"SLURM_CPUS_PER_TASK"}); job.by_slurm && granted) {
    share.threads = std::min(share.threads, *granted);
  }
  share.threads = std::max(1, std::min(share.threads, core_quota() / ranks));
  return share;
}

Cpus initial_cpus() {
  return cpus_in(initial_mask);
}

Cpus current_cpus() {
  return cpus_of(0);
}

Cpus bind_to(const Cpus& cpus) {
  Mask mask{};
  for (const int cpu : cpus) {
    CPU_SET_S(cpu, sizeof(Mask), mask.data());
  }
  // A sandbox may forbid it, and training then only runs slower.
  return ::sched_setaffinity(0, sizeof(Mask), mask.data()) == 0 ? current_cpus() : initial_cpus();
}

} // namespace dt::launcher
