#include "comm/nccl/locations.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <link.h>
#include <unistd.h>

#include <filesystem>
#include <vector>

#include "base/environment.h"

namespace dt::comm::nccl {
namespace {

namespace fs = std::filesystem;

std::string find_probe() {
  std::error_code ignored;
  const fs::path program = fs::read_symlink("/proc/self/exe", ignored);
  Dl_info info{};
  void* loaded = nullptr;
  ::dladdr1(reinterpret_cast<void*>(&find_probe), &info, &loaded, RTLD_DL_LINKMAP);
  const std::string library = loaded == nullptr ? "" : static_cast<const link_map*>(loaded)->l_name;
  const fs::path here = (library.empty() ? program : fs::canonical(library, ignored)).parent_path();

  const fs::path built = DT_NCCL_PROBE;
  // These lead there from the wheel's extension, libdt and an installed extension; see cmake/Install.cmake.
  for (const fs::path& folder : {program.parent_path(), here / "libexec/dt", here / "../libexec/dt",
                                 here / "../../../../libexec/dt", built.parent_path()}) {
    const fs::path path = (folder / built.filename()).lexically_normal();
    if (path.is_absolute() && ::access(path.c_str(), X_OK) == 0) {
      return path;
    }
  }
  return {};
}

int add_folder(dl_phdr_info* library, std::size_t /*size*/, void* folders) {
  const fs::path path = library->dlpi_name;
  for (const char* name : {"libtorch_cpu.so", "libcudart.so", "libnccl.so"}) {
    if (path.filename().string().starts_with(name)) {
      static_cast<std::vector<std::string>*>(folders)->push_back(path.parent_path());
    }
  }
  return 0;
}

} // namespace

const char* probe_path() {
  static const std::string path = find_probe();
  return path.c_str();
}

std::string child_library_path() {
  std::vector<std::string> folders;
  ::dl_iterate_phdr(add_folder, &folders);
  if (is_set("LD_LIBRARY_PATH")) {
    folders.push_back(environment_variable("LD_LIBRARY_PATH"));
  }
  return fmt::to_string(fmt::join(folders, ":"));
}

} // namespace dt::comm::nccl
