#include "examples/interpreters/interpreters.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

namespace dt::examples {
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

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::string read_to_end(int descriptor) {
  std::string text;
  std::array<char, 1024> piece{};
  for (ssize_t got = 0; (got = ::read(descriptor, piece.data(), piece.size())) != 0 && (got > 0 || errno == EINTR);) {
    text.append(piece.data(), got > 0 ? got : 0);
  }
  return text;
}

} // namespace

std::vector<std::string> interpreters() {
  if (!variable("DT_PYTHON").empty()) {
    return {variable("DT_PYTHON")};
  }
  std::vector<std::string> found;
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (!variable(name).empty()) {
      found.push_back(variable(name) + "/bin/python");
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
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_adddup2(&files, ends[1], STDOUT_FILENO);
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::array<std::string, 4> words{python, "-c", kQuestion, package};
  const std::array<char*, 5> pointers{words[0].data(), words[1].data(), words[2].data(), words[3].data(), nullptr};
  pid_t child = 0;
  const bool started = ::posix_spawnp(&child, python.c_str(), &files, nullptr, pointers.data(), environ) == 0;
  ::posix_spawn_file_actions_destroy(&files);
  ::close(ends[1]);
  const std::string output = read_to_end(ends[0]);
  ::close(ends[0]);
  while (started && ::waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  const std::size_t mark = output.rfind('\0');
  return mark == std::string::npos ? std::nullopt : std::optional(output.substr(mark + 1));
}

} // namespace dt::examples
