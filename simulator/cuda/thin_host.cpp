// With CUDA_STAND_IN_THIN_HOST=1, a run that needs tens of GiB of host memory and disk takes a few. Its values, which
// mean nothing on the stand-in anyway, are lost.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>

#include "simulator/cuda/settings.h"

namespace dt::stand_in {
namespace {

/// Smaller buffers and transfers are left alone, since headers and manifests are among them.
constexpr std::size_t kLeastThinned = 4 * kMiB;
constexpr std::size_t kLeastSkipped = kMiB / 4;
/// More would pass the kernel's limit on the mappings of a process.
constexpr std::size_t kRepeats = 16;

/// Replaces a buffer by one run of pages that is mapped again and again.
int repeat_pages(std::byte* start, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  const std::size_t run = ((bytes / kRepeats / page) + 1) * page;
  const int file = ::memfd_create("thin host", MFD_CLOEXEC);
  bool mapped = file >= 0 && ::ftruncate(file, static_cast<off_t>(run)) == 0;
  for (std::size_t done = 0; mapped && done < bytes; done += run) {
    mapped = ::mmap(start + done, std::min(run, bytes - done), PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0) != MAP_FAILED;
  }
  ::close(file);
  return mapped ? 0 : -1;
}

bool is_hole(int file, off_t offset, std::size_t bytes) {
  struct stat facts{};
  const off_t end = offset + static_cast<off_t>(bytes);
  if (::fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode) || end > facts.st_size) {
    return false;
  }
  const off_t position = ::lseek(file, 0, SEEK_CUR);
  const off_t data = ::lseek(file, offset, SEEK_DATA);
  ::lseek(file, position, SEEK_SET);
  return data < 0 || data >= end;
}

/// Tensors are nearly all that is written in large pieces. Text is not, and a header is JSON.
bool looks_like_tensor(const void* data, std::size_t bytes) {
  const auto* first = static_cast<const unsigned char*>(data);
  return bytes >= kLeastSkipped && std::any_of(first + 64, first + 4096, [](unsigned char byte) { return byte < 8; });
}

} // namespace

extern "C" {

// dt asks for huge pages for each of its host buffers, as soon as it has mapped it.
int stub_of_madvise(void* start, std::size_t bytes, int advice) asm("madvise");
int stub_of_madvise(void* start, std::size_t bytes, int advice) {
  return advice == MADV_HUGEPAGE && bytes >= kLeastThinned && settings().thin_host
             ? repeat_pages(static_cast<std::byte*>(start), bytes)
             : static_cast<int>(::syscall(SYS_madvise, start, bytes, advice));
}

ssize_t stub_of_pread(int file, void* into, std::size_t bytes, off_t offset) asm("pread");
ssize_t stub_of_pread(int file, void* into, std::size_t bytes, off_t offset) {
  if (bytes >= kLeastSkipped && settings().thin_host && is_hole(file, offset, bytes)) {
    std::fill_n(static_cast<std::byte*>(into), bytes, std::byte{});
    return static_cast<ssize_t>(bytes);
  }
  return ::syscall(SYS_pread64, file, into, bytes, offset);
}

// Only the last block is written, which gives the file its length.
ssize_t stub_of_pwrite(int file, const void* from, std::size_t bytes, off_t offset) asm("pwrite");
ssize_t stub_of_pwrite(int file, const void* from, std::size_t bytes, off_t offset) {
  constexpr std::size_t kBlock = 4096;
  const std::size_t skipped = settings().thin_host && looks_like_tensor(from, bytes) ? bytes - kBlock : 0;
  const ssize_t written =
      ::syscall(SYS_pwrite64, file, static_cast<const std::byte*>(from) + skipped, bytes - skipped, offset + skipped);
  return written < 0 ? written : written + static_cast<ssize_t>(skipped);
}

} // extern "C"
} // namespace dt::stand_in
