#include "base/mappings.h"

#include <dt/errors.h>

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "base/files.h"
#include "base/safetensors.h"

namespace dt {
namespace {

struct MappedFile {
  std::uintptr_t begin = 0;
  std::int64_t offset = 0;
  ino_t inode = 0;
  std::string path;
};

/// Returns them by their end. One that can write to its file is left out, since the file is then no fixed source.
std::map<std::uintptr_t, MappedFile> mapped_files() {
  std::map<std::uintptr_t, MappedFile> found;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::istringstream fields(line);
    MappedFile mapped;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string rights;
    std::string device;
    fields >> std::hex >> mapped.begin >> dash >> end >> rights >> mapped.offset >> device >> std::dec >> mapped.inode;
    if (std::getline(fields >> std::ws, mapped.path) && mapped.path.starts_with('/') && rights != "rw-s") {
      found.emplace(end, std::move(mapped));
    }
  }
  return found;
}

/// Returns null if the name has since gone, or been given to another file. A file is open only once, since a model may
/// be asked about layer by layer.
std::shared_ptr<const InputFile> open_mapped(const MappedFile& mapped) try {
  static std::mutex mutex;
  static std::map<std::pair<std::string, ino_t>, std::weak_ptr<const InputFile>> files;
  const std::scoped_lock lock(mutex);
  auto& known = files[{mapped.path, mapped.inode}];
  std::shared_ptr<const InputFile> file = known.lock();
  if (file) {
    file->check_unchanged();
    return file;
  }
  file = std::make_shared<const InputFile>(mapped.path);
  struct stat facts{};
  if (::fstat(file->descriptor(), &facts) != 0 || facts.st_ino != mapped.inode) {
    return nullptr;
  }
  known = file;
  return file;
} catch (const InputError&) {
  return nullptr;
}

/// A write to a private mapping replaces the file's page by one of the process, which the kernel's page map shows.
bool has_own_pages(const Descriptor& page_map, std::uintptr_t begin, std::size_t bytes) {
  constexpr std::uint64_t kPresent = std::uint64_t{1} << 63;
  constexpr std::uint64_t kSwapped = std::uint64_t{1} << 62;
  constexpr std::uint64_t kOfFile = std::uint64_t{1} << 61;
  const auto page = static_cast<std::size_t>(::getpagesize());
  std::vector<std::uint64_t> entries(((begin + bytes - 1) / page) - (begin / page) + 1);
  const std::size_t size = entries.size() * sizeof(std::uint64_t);
  return std::cmp_not_equal(
             ::pread(page_map.number(), entries.data(), size, static_cast<off_t>(begin / page * sizeof(std::uint64_t))),
             size) ||
         std::ranges::any_of(entries, [](std::uint64_t entry) {
           return (entry & (kPresent | kSwapped)) != 0 && (entry & kOfFile) == 0;
         });
}

} // namespace

std::vector<std::optional<StoredTensor>> find_in_files(std::span<const at::Tensor> tensors) {
  const auto mappings = mapped_files();
  const Descriptor page_map(::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  std::vector<std::optional<StoredTensor>> found;
  for (const at::Tensor& tensor : tensors) {
    std::optional<StoredTensor>& stored = found.emplace_back();
    if (!tensor.is_cpu() || !tensor.is_contiguous() || tensor.numel() == 0 || tensor.is_conj() || tensor.is_neg()) {
      continue;
    }
    const auto begin = reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
    const auto around = mappings.lower_bound(begin + tensor.nbytes());
    if (around == mappings.end() || around->second.begin > begin || has_own_pages(page_map, begin, tensor.nbytes())) {
      continue;
    }
    const MappedFile& mapped = around->second;
    if (const auto file = open_mapped(mapped)) {
      const std::int64_t offset = mapped.offset + static_cast<std::int64_t>(begin - mapped.begin);
      const FileRange range{file, offset, tensor.sizes().vec(), tensor.scalar_type()};
      stored = {range.shape, range.dtype, range, fmt::format("{} at byte {}", mapped.path, offset)};
    }
  }
  return found;
}

} // namespace dt
