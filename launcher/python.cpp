#include "launcher/python.h"

#include <dt/errors.h>

#include <cstdlib>
#include <filesystem>

#include "base/environment.h"
#include "base/interpreters.h"

namespace dt::launcher {
namespace {

namespace fs = std::filesystem;

/// The path is empty for a wheel, whose interpreter has the package already, and for a build without it.
fs::path own_python_folder() {
  const fs::path here = fs::read_symlink("/proc/self/exe").parent_path();
  for (const char* place : {"../python", "../../lib/dt/python"}) {
    // The first is a build folder's, the second an installation's.
    if (std::error_code ignored; fs::is_regular_file(here / place / "dt_runtime/__main__.py", ignored)) {
      return (here / place).lexically_normal();
    }
  }
  return {};
}

std::string choose_interpreter(bool brings_package) {
  if (is_set("DT_PYTHON")) {
    return interpreters().front();
  }
  const std::string package = brings_package ? "torch" : "dt_runtime";
  std::string tried;
  for (const std::string& python : interpreters()) {
    if (find_package(python, package)) {
      return python;
    }
    tried += (tried.empty() ? "" : ", ") + python;
  }
  throw InputError("no Python here has " + package + " (tried " + tried +
                   "). Activate the environment of the script, or set DT_PYTHON to its interpreter." +
                   (brings_package ? "" : " This dt was built without its Python package: see DT_BUILD_PYTHON."));
}

} // namespace

std::vector<std::string> prepare_python() {
  std::string path = own_python_folder();
  const std::string python = choose_interpreter(!path.empty());
  if (!path.empty()) {
    if (is_set("PYTHONPATH")) {
      path = path + ':' + environment_variable("PYTHONPATH");
    }
    ::setenv("PYTHONPATH", path.c_str(), 1);
  }
  return {python, "-m", "dt_runtime"};
}

} // namespace dt::launcher
