// A rehearsal is an ordinary engine on a platform of the planner's making: its other ranks are imaginary, its device is
// the simulated GPU without values, and nothing that touches the contents of memory or of files is run. Memory is
// counted and device work is issued as ever.

#include "dt/rehearsal.h"

#include <fmt/format.h>
#include <sys/prctl.h>

#include <cstdlib>
#include <sstream>

#include "dt/errors.h"
#include "runtime/plan/hardware_budget.h"
#include "runtime/plan/script_platform.h"
#include "runtime/setup.h"
#include "simulator/cuda_card.h"
#include "simulator/simulator.h"

namespace dt::runtime {
namespace {

class RehearsalPlatform final : public Platform {
 public:
  [[nodiscard]] comm::World open_world() const override {
    return comm::World::rehearsal(hardware_.ranks, hardware_.local_ranks);
  }

  [[nodiscard]] offload::Backend open_backend(const Config& config, comm::World& /*world*/) const override {
    ::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0); // Host memory is only address space, unless a byte of a page is touched.
    sim::Options options = sim::options();
    options.shapes_only = true;
    sim::install(options);
    offload::Backend backend = offload::open_simulator({.budget = config.device_memory,
                                                        .card = hardware_.card,
                                                        .architecture = hardware_.architecture,
                                                        .host_sharers = hardware_.local_ranks});
    backend.access = [](c10::function_ref<void()>) {};
    return backend;
  }

  [[nodiscard]] bool is_cpu(const offload::Backend& /*backend*/) const override { return hardware_.on_cpu(); }
  [[nodiscard]] bool gives_way() const override { return false; }

 private:
  HardwareBudget hardware_ = HardwareBudget::of_rehearsal();
};

// The program makes its engine before it calls dt::plan, so the platform is chosen when the program is loaded.
const bool kRehearsalChosen = [] {
  platform_chooser() = []() -> std::unique_ptr<Platform> {
    if (rehearsing()) {
      return std::make_unique<RehearsalPlatform>();
    }
    return dry_run() && sim::cuda_value_bytes() > 0 ? script_platform() : std::make_unique<Platform>();
  };
  return true;
}();

} // namespace

std::string HardwareBudget::text() const {
  return fmt::format("{} {} {} {} {} {} {} {} {} {:d}", ranks, local_ranks, static_cast<int>(device), card,
                     device_bytes, host_bytes, process_bytes, architecture.compute_capability,
                     architecture.multiprocessors, fragments);
}

HardwareBudget HardwareBudget::of_rehearsal() {
  const char* text = std::getenv(kRehearsalVariable);
  std::istringstream words(text != nullptr ? text : "");
  HardwareBudget hardware;
  int device = 0;
  if (!(words >> hardware.ranks >> hardware.local_ranks >> device >> hardware.card >> hardware.device_bytes >>
        hardware.host_bytes >> hardware.process_bytes >> hardware.architecture.compute_capability >>
        hardware.architecture.multiprocessors >> hardware.fragments)) {
    throw InputError(fmt::format("{} is for dt's own use. Remove it from the environment.", kRehearsalVariable));
  }
  hardware.device = static_cast<DeviceKind>(device);
  return hardware;
}

} // namespace dt::runtime
