#include "offload/scratch_file.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <system_error>
#include <utility>

namespace dt::offload {
namespace {

/// Calls `prepare` with a new file, which afterwards has no name. WSL2's Windows drives and network file systems have
/// no nameless files, and the former cannot grow a file whose name has gone. So there the name goes last.
void open_nameless(const std::filesystem::path& folder, c10::function_ref<void(int descriptor)> prepare) {
  std::filesystem::create_directories(folder);
  if (const int nameless = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR); nameless >= 0) {
    prepare(nameless);
    return;
  }
  std::string name = folder / ".dt-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) {
    throw std::system_error(errno, std::generic_category());
  }
  const auto remove = c10::make_scope_exit([&] { unlink(name.c_str()); });
  prepare(descriptor);
}

} // namespace

ScratchFile::ScratchFile(Memory& memory, const Options& options) : memory_(memory), pool_(memory, options.usual_bytes) {
  for (const auto& [purpose, bytes] : options.holdings) {
    entries_.push_back(memory.ledger().add(Tier::Disk, purpose, bytes));
  }
  const std::int64_t bytes = std::max(block_ceiling(total(options.holdings)), kDiskBlock);
  memory.access(
      [&] { open_nameless(options.folder, [&](int descriptor) { take_room(descriptor, options.folder, bytes); }); });
}

void ScratchFile::take_room(int descriptor, const std::filesystem::path& folder, std::int64_t bytes) {
  struct statfs disk{};
  const bool known = fstatfs(descriptor, &disk) == 0 && disk.f_blocks > 0;
  const auto free = static_cast<std::int64_t>(disk.f_bavail * disk.f_frsize);
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &limit);

  // Both are asked first: trying would fill the disk for a moment, or end the process with SIGXFSZ.
  std::string obstacle;
  if (known && bytes > free) {
    obstacle = fmt::format("its disk has {} free", format_bytes(free));
  } else if (static_cast<rlim_t>(bytes) > limit.rlim_cur) {
    obstacle = fmt::format("`ulimit -f` limits a file to {}", format_bytes(static_cast<std::int64_t>(limit.rlim_cur)));
  } else {
    int code = EINTR;
    while (code == EINTR) {
      code = posix_fallocate(descriptor, 0, bytes); // Under O_DIRECT, glibc could not emulate this call.
    }
    obstacle = code == 0 ? "" : std::generic_category().message(code);
  }
  file_.emplace(descriptor, "dt's file in " + folder.string());
  if (!obstacle.empty()) {
    C10_THROW_ERROR(
        OutOfMemoryError,
        fmt::format("{}: cannot take {} in {}: {}. On disk this rank needs {}. Free some space, name another "
                    "disk with --nvme_path, or keep more in host memory with --optimizer_host_memory.",
                    memory_.who(), format_bytes(bytes), folder.string(), obstacle,
                    memory_.ledger().describe(Tier::Disk)));
  }
  if (known && disk.f_type == TMPFS_MAGIC) {
    std::cerr << fmt::format("dt: {}: {} is in memory (tmpfs), so offloading there saves none.\n", memory_.who(),
                             folder.string());
  }
}

void ScratchFile::transfer(std::span<const Extent> extents, bool writing) {
  std::vector<IoPool::Piece> pieces;
  std::int64_t total = 0;
  for (const auto& [offset, values] : extents) {
    const std::int64_t end = offset + static_cast<std::int64_t>(values.nbytes());
    total += end - offset;
    // Pieces meet at the edges of blocks, and a last, partial block is a piece of its own.
    for (std::int64_t at = offset; file_ && at < end;) {
      const std::int64_t stop =
          at < block_floor(end) ? std::min(block_floor(at) + pool_.piece_bytes(), block_floor(end)) : end;
      const std::span data(static_cast<std::byte*>(values.data_ptr()) + (at - offset), stop - at);
      pieces.emplace_back([this, at, data, writing](std::byte* buffer) { move_piece(at, data, writing, buffer); });
      at = stop;
    }
  }
  pool_.run(std::move(pieces));
  memory_.ledger().count({.read = writing ? 0 : total, .written = writing ? total : 0});
  memory_.device().clock().spend_disk(total);
}

void ScratchFile::move_piece(std::int64_t offset, std::span<std::byte> data, bool writing, std::byte* buffer) const {
  const std::int64_t bytes = std::ssize(data);
  const bool whole_blocks = offset % kDiskBlock == 0 && bytes % kDiskBlock == 0;
  const bool in_place = whole_blocks && reinterpret_cast<std::uintptr_t>(data.data()) % kDiskBlock == 0;
  std::byte* blocks = in_place ? data.data() : buffer;
  std::byte* start = writing && whole_blocks ? blocks : file_->read(offset, bytes, blocks);
  if (start == nullptr) {
    throw std::system_error(EIO, std::generic_category(), file_->name() + " has been cut short");
  }
  if (!in_place) {
    std::memcpy(writing ? start : data.data(), writing ? data.data() : start, data.size());
  }
  if (writing) {
    file_->write(offset, bytes, blocks);
  }
}

} // namespace dt::offload
