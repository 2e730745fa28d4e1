#include "offload/home.h"

namespace dt::offload {

std::vector<HomeKind>& home_kinds() {
  static std::vector<HomeKind> kinds{file_home, masters_home, in_place_home, memory_home};
  return kinds;
}

std::shared_ptr<Home> make_home(const HomeRequest& request) {
  for (const HomeKind kind : home_kinds()) {
    if (std::shared_ptr<Home> home = kind(request)) {
      return home;
    }
  }
  TORCH_INTERNAL_ASSERT(false, "no kind of home takes this request");
}

void Home::write(Range /*range*/, const at::Tensor& /*values*/) {
  TORCH_INTERNAL_ASSERT(false, "this kind of home cannot be written");
}

at::Tensor HomeRequest::host_memory(std::int64_t elements) const {
  return shared ? resources.memory.shared(purpose, format.numel(), format.dtype(), Pinned::IfRoom, *shared->file,
                                          shared->offset, resources.world.local_size())
                : resources.memory.on_host(purpose, elements, format.dtype(), Pinned::IfRoom);
}

} // namespace dt::offload
