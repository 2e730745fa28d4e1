// This is an installed dt_launch. It finds the LibTorch that dt was built with, wherever that is on this machine, and
// becomes the launcher proper. It links no LibTorch, so that it can say when there is none.

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/environment.h"
#include "base/interpreters.h"
#include "launcher/library_path.h"

namespace dt::launcher {
namespace {

namespace fs = std::filesystem;

class Unsuitable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

bool is_there(const fs::path& path) {
  return ::access(path.c_str(), F_OK) == 0;
}

std::vector<fs::path> split(const char* list) {
  std::vector<fs::path> paths;
  std::istringstream text(list);
  for (std::string path; std::getline(text, path, ':');) {
    paths.emplace_back(path);
  }
  return paths;
}

/// Returns an empty string if `torch` is no LibTorch.
std::string version_of(const fs::path& torch) {
  std::ifstream file(torch / "share/cmake/Torch/TorchConfigVersion.cmake");
  std::string word;
  while (file >> word && word != "set(PACKAGE_VERSION") {
  }
  std::string version;
  file >> std::quoted(version);
  return version;
}

/// A wheel's CUDA libraries are in packages beside it.
fs::path folder_of(const fs::path& library, const fs::path& torch) {
  if (is_there(torch / "lib" / library)) {
    return torch / "lib";
  }
  std::error_code ignored;
  for (const fs::directory_entry& package : fs::directory_iterator(torch / "../nvidia", ignored)) {
    if (is_there(package.path() / "lib" / library)) {
      return package.path() / "lib";
    }
  }
  throw Unsuitable(torch.string() + " lacks " + library.string() + ", so it was not built for the same CUDA");
}

/// Lists the folders that the loader needs, parted by colons.
std::string folders_for(const fs::path& torch) {
  if (const std::string version = version_of(torch); version != DT_TORCH_VERSION) {
    throw Unsuitable(torch.string() + (version.empty() ? " holds no LibTorch" : " is version " + version));
  }
  std::string folders;
  const auto add = [&](const fs::path& folder) {
    const std::string entry = fs::weakly_canonical(folder).string() + ':';
    folders += folders.find(entry) == std::string::npos ? entry : "";
  };
  for (const fs::path& library : split(DT_LIBRARIES_WITH_TORCH)) {
    add(folder_of(library, torch));
  }
  for (const fs::path& library : split(DT_LIBRARIES_APART)) {
    add(library.parent_path());
  }
  folders.pop_back();
  return folders;
}

std::string find_libtorch() {
  std::string faults;
  const auto attempt = [&](const fs::path& torch) {
    try {
      return folders_for(torch);
    } catch (const Unsuitable& error) {
      const std::string fault = std::string("  ") + error.what() + '\n';
      faults += faults.find(fault) == std::string::npos ? fault : "";
      return std::string();
    }
  };
  std::string folders;
  if (const std::string named = environment_variable("DT_TORCH_DIR"); !named.empty()) {
    folders = attempt(named);
  } else {
    for (const std::string& python : dt::interpreters()) {
      if (const auto torch = folders.empty() ? dt::find_package(python, "torch") : std::nullopt) {
        folders = attempt(*torch);
      }
    }
    if (folders.empty()) {
      folders = attempt(DT_TORCH_ROOT);
    }
  }
  if (folders.empty()) {
    throw Unsuitable("this dt needs LibTorch " DT_TORCH_VERSION ", which it was built with, but\n" + faults +
                     "Run `pip install torch==" DT_TORCH_VERSION
                     "` in the active environment, or set DT_TORCH_DIR to the folder of that LibTorch, or build dt "
                     "against yours.");
  }
  return folders;
}

[[noreturn]] void start(char** arguments) {
  const fs::path prefix = fs::read_symlink("/proc/self/exe").parent_path().parent_path();
  if (!is_set("DT_PYTHON") && is_there(prefix / "bin/python") &&
      (is_there(prefix / "pyvenv.cfg") || is_there(prefix / "conda-meta"))) {
    ::setenv("DT_PYTHON", (prefix / "bin/python").c_str(), 1);
  }
  extend_library_path(find_libtorch());
  const fs::path launcher = prefix / "libexec/dt/dt_launch";
  ::execv(launcher.c_str(), arguments);
  const std::string cause = std::generic_category().message(errno);
  throw std::runtime_error("cannot run " + launcher.string() + ": " + cause +
                           ". Move the installation as a whole, or make a symbolic link to its bin/dt_launch.");
}

} // namespace
} // namespace dt::launcher

int main(int /*argc*/, char** argv) {
  std::signal(SIGUSR1, SIG_IGN); // It asks a trainer for a checkpoint, and must not end one that is starting.
  try {
    dt::launcher::start(argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
}
