#include "base/interpreters.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/posix.h"
#include "base/shell.h"

namespace dt {
namespace {

/// Imports nothing of the package, which for torch would take seconds. The zero sets the answer apart from whatever
/// the interpreter prints as it starts.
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
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) {
    return std::nullopt;
  }
  const Descriptor reading(ends[0]);
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::vector<std::string> words = {python, "-c", kQuestion, package};
  pid_t child = 0;
  const bool started = ::posix_spawnp(&child, python.c_str(), &files, nullptr, pointers_to(words).data(), environ) == 0;
  ::posix_spawn_file_actions_destroy(&files);
  ::close(ends[1]);
  const std::string output = read_to_end(reading);
  while (started && ::waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  const std::size_t mark = output.rfind('\0');
  return mark == std::string::npos ? std::nullopt : std::optional(output.substr(mark + 1));
}

} // namespace dt
