// Preloaded into a trainer, this stands for a file system that refuses each rename to a path that ends in
// $REFUSED_RENAME.

#include <fcntl.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string_view>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's names are reserved.
extern "C" int rename(const char* from, const char* to) noexcept {
  const char* refused = std::getenv("REFUSED_RENAME");
  // Moving a file back out of superseded-N/ works, as undoing a rename does on a real disk.
  if (refused != nullptr && std::string_view(to).ends_with(refused) &&
      std::string_view(from).find("superseded-") == std::string_view::npos) {
    errno = EPERM;
    return -1;
  }
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
