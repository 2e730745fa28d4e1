#include "runtime/plan/child.h"

#include <fmt/format.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

#include "dt/run.h"

namespace dt::runtime {
namespace {

/// A restarted process writes its answer to this descriptor, which is above those that programs and shells use.
constexpr int kAnswerDescriptor = 213;
constexpr std::chrono::milliseconds kNap(4);
constexpr std::chrono::minutes kPatience(15);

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

std::string written_to(const Descriptor& file) {
  ::lseek(file.number(), 0, SEEK_SET);
  return read_to_end(file);
}

std::vector<std::string> own_arguments() {
  std::vector<std::string> words;
  std::ifstream file("/proc/self/cmdline");
  for (std::string word; std::getline(file, word, '\0');) {
    words.push_back(word);
  }
  return words;
}

} // namespace

Child Child::copy(const std::function<std::string()>& work) {
  Child child;
  child.process_.emplace([&] {
    ::dup2(child.errors_.number(), STDERR_FILENO);
    try {
      answer_and_exit(child.answer_.number(), work());
    } catch (const std::exception& error) {
      fmt::print(stderr, "{}\n", error.what());
    }
  });
  return child;
}

Child Child::restart(const std::string& variable, const std::string& value) {
  // With a launcher's variables, the process would try to join the job. With threads, or once it had started CUDA, it
  // could not be copied.
  std::vector<std::string> dropped = mpi_variable_prefixes();
  dropped.insert(dropped.end(), {"SLURM_", "MKL_NUM_THREADS="});
  Child child;
  child.process_.emplace(
      Process::Options{.command = own_arguments(),
                       .program = "/proc/self/exe",
                       .variables = {{variable, value}, {"OMP_NUM_THREADS", "1"}, {"CUDA_VISIBLE_DEVICES", ""}},
                       .dropped_variables = dropped,
                       .descriptors = {{STDIN_FILENO, Process::kNull},
                                       {STDOUT_FILENO, Process::kNull},
                                       {STDERR_FILENO, child.errors_.number()},
                                       {kAnswerDescriptor, child.answer_.number()}}});
  return child;
}

void Child::reply(const std::string& text) {
  answer_and_exit(kAnswerDescriptor, text);
}

std::string Child::answer() {
  for (auto waited = std::chrono::milliseconds(0); !process_->poll(); waited += kNap) {
    if (waited > kPatience) {
      throw std::runtime_error(fmt::format("it had not ended after {} minutes", kPatience.count()));
    }
    report_progress();
    std::this_thread::sleep_for(kNap);
  }
  const int status = process_->wait();
  std::string text = written_to(answer_);
  if ((status == 0 || status == Process::kUnknownStatus) && !text.empty()) {
    return text;
  }
  std::string words = written_to(errors_);
  words.erase(words.find_last_not_of('\n') + 1);
  if (status > Process::kSignalled) {
    words += fmt::format("{}it ended with the signal \"{}\"", words.empty() ? "" : "\n",
                         ::strsignal(status - Process::kSignalled));
  }
  throw std::runtime_error(words.empty() ? "it ended without coming to dt::plan" : words);
}

} // namespace dt::runtime
