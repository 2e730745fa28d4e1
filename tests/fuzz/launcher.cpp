// An input is a file "words", with an argument on each line, and the files that they name. It reaches the command
// line, sizes, accelerate's YAML and DeepSpeed's JSON.

#include <cstdlib>
#include <sstream>

#include "launcher/command_line.h"
#include "tests/fuzz/harness.h"

namespace dt::fuzz {
namespace {

namespace po = boost::program_options;

po::options_description describe_flags() {
  po::options_description flags;
  flags.add_options()("train_batch_size", po::value<std::int64_t>()->default_value(4));
  flags.add_options()("learning_rate", po::value<double>()->default_value(1e-5));
  flags.add_options()("max_grad_norm", po::value<double>()->default_value(1));
  flags.add_options()("validation_prompt", po::value<std::vector<std::string>>()->multitoken());
  flags.add_options()("gradient_checkpointing", po::bool_switch());
  return flags;
}

} // namespace

void try_input(std::string_view input) {
  static const std::vector<dt::Program> programs = {
      {.name = "train", .script_names = {"train.py"}, .describe_flags = describe_flags}};
  Files files = files_in(input);
  std::vector<std::string> words;
  std::istringstream lines(files["words"]);
  for (std::string word; std::getline(lines, word);) {
    words.emplace_back(word.c_str()); // NOLINT(readability-redundant-string-cstr): no argument holds a zero.
  }
  files.erase("words");
  const std::filesystem::path before = std::filesystem::current_path();
  const std::filesystem::path folder = lay_out(files);
  std::filesystem::current_path(folder);
  setenv("HF_HOME", folder.c_str(), 1); // Keeps the user's default config out.
  accept_or_refuse([&] {
    Config config;
    for (const auto& [name, value] : launcher::parse_command_line(words, programs, {}).settings) {
      config.set(name, value);
    }
    config.validate();
  });
  std::filesystem::current_path(before);
}

} // namespace dt::fuzz
