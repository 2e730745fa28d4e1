#include "runtime/plan/child.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "dt/run.h"

namespace dt::runtime {
namespace {

/// Where a restarted process finds the file for its answer. Above what programs and their shells use.
constexpr int kAnswerDescriptor = 213;
constexpr std::chrono::milliseconds kNap(4);
constexpr std::chrono::minutes kPatience(15);

int checked(int result, const char* what) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), what);
  }
  return result;
}

[[noreturn]] void answer_and_exit(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(descriptor, text.data(), text.size());
    if (written <= 0) {
      ::_exit(1);
    }
    text.remove_prefix(written);
  }
  ::_exit(0);
}

std::string contents(int descriptor) {
  std::string text(std::max<off_t>(::lseek(descriptor, 0, SEEK_END), 0), '\0');
  text.resize(std::max<ssize_t>(::pread(descriptor, text.data(), text.size(), 0), 0));
  return text;
}

std::vector<std::string> own_arguments() {
  std::vector<std::string> words;
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) {
    words.push_back(word);
  }
  return words;
}

/// With a launcher's variables, the process would try to join the job. With threads, or once it had
/// started CUDA, it could not be copied.
std::vector<std::string> lone_environment() {
  constexpr auto kDropped = std::to_array<std::string_view>(
      {"OMPI_", "PMIX_", "PMI_", "OPAL_", "SLURM_", "OMP_NUM_THREADS=", "MKL_NUM_THREADS=", "CUDA_VISIBLE_DEVICES="});
  std::vector<std::string> entries{"OMP_NUM_THREADS=1", "CUDA_VISIBLE_DEVICES="};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (std::ranges::none_of(kDropped, [&](std::string_view prefix) { return text.starts_with(prefix); })) {
      entries.emplace_back(text);
    }
  }
  return entries;
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) {
    pointers.push_back(word.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

} // namespace

Child::Child()
    : answer_(checked(::memfd_create("dt answer", MFD_CLOEXEC), "memfd_create")),
      errors_(checked(::memfd_create("dt errors", MFD_CLOEXEC), "memfd_create")) {}

Child::Child(Child&& other) noexcept
    : process_(std::exchange(other.process_, -1)),
      answer_(std::exchange(other.answer_, -1)),
      errors_(std::exchange(other.errors_, -1)) {}

Child::~Child() {
  if (process_ > 0) {
    ::kill(process_, SIGKILL);
    ::waitpid(process_, nullptr, 0);
  }
  for (const int descriptor : {answer_, errors_}) {
    if (descriptor >= 0) {
      ::close(descriptor);
    }
  }
}

Child Child::copy(const std::function<std::string()>& work) {
  Child child;
  child.process_ = checked(::fork(), "fork");
  if (child.process_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(child.errors_, STDERR_FILENO);
    try {
      answer_and_exit(child.answer_, work());
    } catch (const std::exception& error) {
      fmt::print(stderr, "{}\n", error.what());
    }
    ::_exit(1);
  }
  return child;
}

Child Child::restart(const std::string& variable, const std::string& value) {
  std::vector<std::string> arguments = own_arguments();
  std::vector<std::string> environment = lone_environment();
  environment.push_back(variable + "=" + value);

  Child child;
  posix_spawn_file_actions_t actions;
  ::posix_spawn_file_actions_init(&actions);
  ::posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  ::posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  ::posix_spawn_file_actions_adddup2(&actions, child.errors_, STDERR_FILENO);
  ::posix_spawn_file_actions_adddup2(&actions, child.answer_, kAnswerDescriptor);
  pid_t process = -1;
  const int status = ::posix_spawn(&process, "/proc/self/exe", &actions, nullptr, pointers_to(arguments).data(),
                                   pointers_to(environment).data());
  ::posix_spawn_file_actions_destroy(&actions);
  if (status != 0) {
    throw std::system_error(status, std::generic_category(), "starting this program again");
  }
  child.process_ = process;
  return child;
}

void Child::reply(const std::string& text) {
  answer_and_exit(kAnswerDescriptor, text);
}

std::string Child::answer() {
  int status = 0;
  for (auto waited = std::chrono::milliseconds(0); ::waitpid(process_, &status, WNOHANG) == 0; waited += kNap) {
    if (waited > kPatience) {
      throw std::runtime_error(fmt::format("it had not ended after {} minutes", kPatience.count()));
    }
    report_progress();
    std::this_thread::sleep_for(kNap);
  }
  process_ = -1;
  std::string text = contents(answer_);
  if (status == 0 && !text.empty()) {
    return text;
  }
  std::string words = contents(errors_);
  words.erase(words.find_last_not_of('\n') + 1);
  if (WIFSIGNALED(status)) {
    words += fmt::format("{}it ended with the signal \"{}\"", words.empty() ? "" : "\n", ::strsignal(WTERMSIG(status)));
  }
  throw std::runtime_error(words.empty() ? "it ended without coming to dt::plan" : words);
}

} // namespace dt::runtime
