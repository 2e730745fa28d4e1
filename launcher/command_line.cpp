#include "launcher/command_line.h"

#include <dt/errors.h>

#include <fmt/format.h>
#include <boost/program_options/parsers.hpp>

#include <algorithm>
#include <array>

#include "base/settings.h"
#include "base/spelling.h"
#include "launcher/accelerate.h"
#include "launcher/configure.h"
#include "launcher/programs.h"

namespace dt::launcher {
namespace {

namespace po = boost::program_options;
using WordSpan = std::span<const std::string>;

constexpr unsigned kHelpWidth = 110;

constexpr auto kShortFlags = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"-h", "help"}, {"-q", "quiet"}, {"-t", "tee"}, {"-m", "module"}});

/// As in the Python scripts, "-1" and "--a dash of salt" are values.
bool is_flag(std::string_view word) {
  return word == "-h" || (word.starts_with("--") && word.substr(0, word.find('=')).find(' ') == std::string_view::npos);
}

/// Describes the flags that may stand before the program: dt's, and the rest of accelerate's.
const po::options_description& describe_leading_flags() {
  static const po::options_description flags = [] {
    po::options_description all = describe_launcher_flags();
    add_accelerate_flags(all);
    return all;
  }();
  return flags;
}

bool is_help(std::string_view word) {
  return word == "--help" || word == "-h";
}

bool knows(const po::options_description& flags, const std::string& name) {
  return !name.empty() && flags.find_nothrow(name, /*approx=*/false) != nullptr;
}

bool has(const std::vector<po::option>& flags, std::string_view name) {
  return std::ranges::count(flags, name, &po::option::string_key) > 0;
}

/// Removes a switch that has had its effect, and says whether it was there.
bool take(std::vector<po::option>& flags, std::string_view name) {
  return std::erase_if(flags, [&](const po::option& flag) { return flag.string_key == name; }) > 0;
}

std::string suggest_flag(std::string_view typed, const po::options_description& known) {
  std::vector<std::string> names;
  for (const auto& option : known.options()) {
    if (!option->long_name().ends_with('*')) {
      names.push_back(option->long_name());
    }
  }
  const auto guess = nearest(typed, names);
  return guess ? fmt::format("Did you mean --{}?", *guess) : "--help lists the flags.";
}

[[noreturn]] void refuse_flag(const std::string& name, const po::options_description& known,
                              std::span<const Program> programs) {
  for (const Program& program : programs) {
    if (knows(program.describe_flags(), name)) {
      throw InputError(fmt::format("--{} is a flag of {}: put it after that name.", name, program.name));
    }
  }
  if (knows(describe_leading_flags(), name)) {
    throw InputError(fmt::format("--{} is a flag of the launcher: put it before the program's name.", name));
  }
  throw InputError(fmt::format("there is no flag --{}. {}", name, suggest_flag(name, known)));
}

/// Returns the flag that `word` is, without its dashes. Only those before the program have short forms, but for -h.
std::optional<std::string> as_flag(const std::string& word, const po::options_description& known) {
  for (const auto& [letter, name] : kShortFlags) {
    if (word == letter && knows(known, std::string(name))) {
      return std::string(name);
    }
  }
  return is_flag(word) ? std::optional(word.substr(2)) : std::nullopt;
}

/// accelerate takes --num-processes for --num_processes.
std::string known_name(const std::string& typed, const po::options_description& known,
                       std::span<const Program> programs) {
  std::string name = typed;
  std::ranges::replace(name, '-', '_');
  if (!knows(known, name)) {
    refuse_flag(name, known, programs);
  }
  return name;
}

/// Takes flags and their values off the front of `words`, up to the first word that is neither. Of a flag that is
/// repeated, the last counts.
///
/// Boost's own splitter cannot stop at a program's name, and refuses `--prompt=`.
std::vector<po::option> take_flags(WordSpan& words, const po::options_description& known,
                                   std::span<const Program> programs) {
  std::vector<po::option> flags;
  while (!words.empty() && as_flag(words.front(), known)) {
    const std::string word = *as_flag(words.front(), known);
    words = words.subspan(1);
    const std::size_t equals = word.find('=');
    const std::string name = known_name(word.substr(0, equals), known, programs);
    const auto semantic = known.find(name, /*approx=*/false).semantic();
    std::vector<std::string> values;
    if (equals != std::string::npos) {
      values.push_back(word.substr(equals + 1));
    }
    for (; values.size() < semantic->max_tokens() && !words.empty() && !is_flag(words.front());
         words = words.subspan(1)) {
      values.push_back(words.front());
    }
    if (values.size() < semantic->min_tokens()) {
      throw InputError(fmt::format("--{} needs a value.", name));
    }
    if (values.size() > semantic->max_tokens()) {
      throw InputError(fmt::format("--{} takes no value: pass it alone, or leave it out.", name));
    }
    if (!semantic->is_composing()) {
      std::erase_if(flags, [&](const po::option& earlier) { return earlier.string_key == name; });
    }
    flags.emplace_back(name, values);
  }
  return flags;
}

/// A setting's values may be spelt differently, as 8G and 8GiB are.
bool mean_the_same(const std::string& name, const std::string& first, const std::string& second) {
  if (!is_setting(name)) {
    return first == second;
  }
  std::array<Config, 2> configs;
  configs[0].set(name, first);
  configs[1].set(name, second);
  return configs[0] == configs[1];
}

/// `flags` holds those from before the program's name, and then those from after it. A switch becomes "true".
Entries merge_sides(std::span<const po::option> flags) {
  Entries merged;
  for (const po::option& flag : flags) {
    const std::string value = flag.value.empty() ? "true" : flag.value.front();
    const auto first = std::ranges::find(merged, flag.string_key, &Entry::key);
    if (first == merged.end()) {
      merged.push_back({flag.string_key, value});
    } else if (first->value != value && !mean_the_same(flag.string_key, first->value, value)) {
      throw InputError(fmt::format("--{} is {} before the program's name and {} after it. Keep one.", flag.string_key,
                                   first->value, value));
    }
  }
  return merged;
}

[[noreturn]] void refuse_word(const std::string& word, const po::options_description& known) {
  if (word.starts_with('-')) {
    throw InputError(fmt::format("there is no flag {}. {}", word, suggest_flag(word.substr(1), known)));
  }
  throw InputError(fmt::format("\"{}\" belongs to no flag. If it is part of a value, put that value in quotes.", word));
}

/// Stores the built-in program's flags in `line` and `choices`, and returns the launcher's.
std::vector<po::option> read_program_flags(WordSpan words, const po::options_description& launcher_flags,
                                           CommandLine& line, Choices& choices) {
  const po::options_description program_flags = line.built_in->describe_flags();
  po::options_description known;
  known.add(launcher_flags).add(program_flags);
  std::vector<po::option> for_launcher;
  po::parsed_options for_program(&program_flags, po::command_line_style::allow_long);
  for (const po::option& flag : take_flags(words, known, {})) {
    (knows(launcher_flags, flag.string_key) ? for_launcher : for_program.options).push_back(flag);
  }
  if (!words.empty()) {
    refuse_word(words.front(), known);
  }
  try {
    po::store(for_program, line.flags);
    po::notify(line.flags);
  } catch (const po::error& error) {
    throw InputError(fmt::format("{}. See dt_launch {} --help.", error.what(), line.built_in->name));
  }
  for (const po::option& flag : for_program.options) {
    choices.offer({Source::Flags, flag.string_key, flag.value.empty() ? "" : flag.value.front(), flag.string_key});
  }
  return for_launcher;
}

} // namespace

po::options_description describe_launcher_flags() {
  po::options_description flags("Runtime flags", kHelpWidth);
  auto add = flags.add_options();
  add("num_processes", po::value<std::string>()->value_name("N"),
      "Start this many ranks on this machine, one for each GPU. Default: 1, or the ranks of mpirun.");
  for (const Setting& setting : settings()) {
    const std::string name(setting.name);
    const std::string help(setting.help);
    if (setting.values.empty()) {
      add(name.c_str(), help.c_str());
    } else {
      add(name.c_str(), po::value<std::string>()->value_name(std::string(setting.values)), help.c_str());
    }
  }
  add("dry_run", "Rehearse the run of a built-in program or a Python script, print the plan, and train nothing.");
  add("dry_run_steps", po::value<std::string>()->value_name("N"),
      "A script's dry run ends after this many optimizer steps. Raise it to reach a validation. Default: 4.");
  add("gpu_ids", po::value<std::string>()->value_name("all|0,1,..."), "The GPUs to use on this machine. Default: all.");
  add("config_file", po::value<std::string>()->value_name("FILE"),
      "accelerate's YAML; /dev/null for none. Default: accelerate's default config, if there is one.");
  add("deepspeed_config_file", po::value<std::string>()->value_name("FILE"), "DeepSpeed's JSON.");
  add("text_encoding", po::value<std::string>()->value_name("NAME"),
      "The encoding of captions, lists and config files that have no byte order mark, such as shift_jis or "
      "windows-1250. Default: utf-8.");
  add("use_deepspeed", "Not needed; accepted so that accelerate's command lines work.");
  add("help", "Show this text.");
  return flags;
}

CommandLine parse_command_line(WordSpan arguments, std::span<const Program> programs, const Job& job) {
  const po::options_description& leading_flags = describe_leading_flags();
  std::vector<po::option> flags = take_flags(arguments, leading_flags, programs);
  CommandLine line;
  line.help = has(flags, "help");
  if (arguments.empty()) {
    if (line.help) {
      return line;
    }
    throw InputError(fmt::format("name a program to run. {}", list_programs(programs)));
  }

  const std::string& name = arguments.front();
  const WordSpan rest = arguments.subspan(1);
  if (name.starts_with('-')) {
    refuse_word(name, leading_flags);
  }
  const bool module = has(flags, "module");
  if (module && has(flags, "no_python")) {
    throw InputError("--module asks for Python, and --no_python forbids it. Keep one.");
  }
  line.built_in = module ? nullptr : find_program(name, programs);
  line.help = line.help || (line.built_in != nullptr && std::ranges::any_of(rest, is_help));
  if (line.help) {
    return line;
  }
  Choices choices;
  if (line.built_in == nullptr) {
    if (module) {
      line.command.emplace_back("-m");
    }
    line.command.insert(line.command.end(), arguments.begin(), arguments.end());
    line.python = module || (name.ends_with(".py") && !take(flags, "no_python"));
    if (!module) {
      check_runnable(name, line.python);
    }
  } else {
    if (name != line.built_in->name) {
      line.notes.push_back(
          fmt::format("{} is not a file here, so the built-in {} runs in its place.", name, line.built_in->name));
    }
    std::ranges::move(read_program_flags(rest, describe_launcher_flags(), line, choices), std::back_inserter(flags));
  }
  configure(line, merge_sides(flags), std::move(choices), job);
  return line;
}

} // namespace dt::launcher
