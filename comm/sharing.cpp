#include "comm/sharing.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

namespace dt::comm {

std::optional<SharedFile> share_on_machine(World& world, std::int64_t bytes) {
  std::optional<SharedFile> file;
  if (world.local_rank() == 0) {
    file = SharedFile::create(bytes);
  }
  const std::vector<std::string> addresses = world.all_gather_text(file ? file->address() : "");
  if (world.local_rank() != 0) {
    file = SharedFile::open(addresses.at(world.local_ranks().front()));
  }
  const std::vector<std::string> opened = world.all_gather_text(file ? "yes" : "");
  const bool everywhere = std::ranges::none_of(world.local_ranks(), [&](int rank) { return opened.at(rank).empty(); });
  return everywhere ? std::move(file) : std::nullopt;
}

} // namespace dt::comm
