#include "launcher/job.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>

#include "base/environment.h"
#include "base/text.h"

namespace dt::launcher {
namespace {

/// These are set only if the job was launched. 0 stands for a number that is not known.
constexpr const char* kInheritedSize = "DT_LAUNCH_RANKS";
constexpr const char* kInheritedLocalSize = "DT_LAUNCH_LOCAL_RANKS";

bool is_binding_chosen() {
  constexpr std::array kBindings{
      "OMPI_MCA_hwloc_base_binding_policy",   "OMPI_MCA_hwloc_base_cpu_set",        "OMPI_MCA_hwloc_base_cpu_list",
      "OMPI_MCA_hwloc_base_bind_to_core",     "OMPI_MCA_hwloc_base_bind_to_socket", "OMPI_MCA_rmaps_base_cpus_per_proc",
      "OMPI_MCA_rmaps_base_cpus_per_rank",    "OMPI_MCA_rmaps_rank_file_path",      "OMPI_MCA_orte_rankfile",
      "PRTE_MCA_hwloc_default_binding_policy"};
  // A mapping binds only if it gives a number of cores, as slot:PE=4 does.
  const std::string mapping = lower_case(environment_variable("OMPI_MCA_rmaps_base_mapping_policy"));
  return std::ranges::any_of(kBindings, is_set) || mapping.find("pe=") != std::string::npos;
}

} // namespace

Job Job::from_environment() {
  const auto rank = environment_number({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"});
  const auto size = environment_number({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
  // A Slurm step of one task is most often an interactive shell, which may start ranks of its own.
  return {.launched = is_set("OMPI_COMM_WORLD_RANK") || (size ? *size > 1 : is_set("PMIX_RANK")),
          .by_slurm = !is_set("OMPI_COMM_WORLD_RANK") && is_set("SLURM_STEP_NUM_TASKS"),
          .rank = rank.value_or(0),
          .size = size,
          .local_rank = environment_number({"OMPI_COMM_WORLD_LOCAL_RANK"}).value_or(0),
          .local_size = environment_number({"OMPI_COMM_WORLD_LOCAL_SIZE"}),
          .binding_chosen = is_binding_chosen()};
}

void Job::export_for_rehearsal() const {
  if (launched) {
    ::setenv(kInheritedSize, std::to_string(size.value_or(0)).c_str(), 1);
    ::setenv(kInheritedLocalSize, std::to_string(local_size.value_or(0)).c_str(), 1);
  } else {
    ::unsetenv(kInheritedSize);
    ::unsetenv(kInheritedLocalSize);
  }
}

Job Job::inherited() {
  const auto known = [](const char* variable) {
    const auto number = environment_number({variable});
    return number == 0 ? std::nullopt : number;
  };
  return {.launched = is_set(kInheritedSize), .size = known(kInheritedSize), .local_size = known(kInheritedLocalSize)};
}

} // namespace dt::launcher
