#include "base/interpreters.h"

#include <system_error>

#include "base/environment.h"
#include "base/process.h"

namespace dt {
namespace {

/// This script imports nothing of the package, which for torch would take seconds. The zero sets the answer apart from
/// whatever the interpreter prints as it starts.
constexpr const char* kQuestion = R"(
import sys
sys.path = [folder for folder in sys.path if folder]
import importlib.util, os
sys.stdout.flush()
os.write(1, b"\0" + os.fsencode(os.path.dirname(importlib.util.find_spec(sys.argv[1]).origin)))
os._exit(0)
)";

} // namespace

std::vector<std::string> interpreters() {
  if (const std::string chosen = environment_variable("DT_PYTHON"); !chosen.empty()) {
    return {chosen};
  }
  std::vector<std::string> found;
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (const std::string prefix = environment_variable(name); !prefix.empty()) {
      found.push_back(prefix + "/bin/python");
    }
  }
  found.insert(found.end(), {"python3", DT_SETUP_PYTHON});
  return found;
}

std::optional<std::string> find_package(const std::string& python, const std::string& package) {
  try {
    const auto [status, output] =
        run_and_capture({.command = {python, "-c", kQuestion, package},
                         .descriptors = {{STDIN_FILENO, Process::kNull}, {STDERR_FILENO, Process::kNull}}},
                        STDOUT_FILENO);
    const std::size_t mark = output.rfind('\0');
    return mark == std::string::npos ? std::nullopt : std::optional(output.substr(mark + 1));
  } catch (const std::system_error&) {
    return std::nullopt;
  }
}

} // namespace dt
