#include "launcher/configure.h"

#include <dt/errors.h>
#include <dt/rehearsal.h>

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <fmt/ranges.h>
#include <boost/program_options/parsers.hpp>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "base/environment.h"
#include "base/settings.h"
#include "base/text.h"
#include "base/text_encoding.h"
#include "launcher/accelerate.h"
#include "launcher/deepspeed.h"
#include "launcher/reader.h"
#include "offload/backend.h"

namespace dt::launcher {
namespace {

namespace fs = std::filesystem;
namespace po = boost::program_options;

constexpr const char* kNoFile = "/dev/null";
constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";
/// These offers are neither a setting's nor a trainer's.
constexpr std::string_view kOfLauncher =
    "distributed_type num_processes num_machines hostfile num_cpu_threads_per_process gpu_ids config_file "
    "deepspeed_config_file dry_run dry_run_steps text_encoding";

void read_flags(const Entries& flags, Choices& choices) {
  Entries foreign;
  for (const Entry& flag : flags) {
    if (flag.value.empty() && flag.key != "trace" && flag.key != "rdzv_conf") {
      choices.refuse(Source::Flags, flag.key,
                     "is empty. If its value comes from a shell variable, check that it is set.");
    }
    if (is_setting(flag.key) || is_among(flag.key, kOfLauncher)) {
      choices.offer({Source::Flags, flag.key, flag.value, flag.key});
    } else {
      foreign.push_back(flag);
    }
  }
  read_accelerate_flags(std::move(foreign), choices);
}

void read_environment(const Job& job, Choices& choices) {
  for (const Setting& setting : settings()) {
    if (const std::string variable = setting.variable(); is_set(variable.c_str())) {
      choices.offer({Source::Environment, std::string(setting.name), environment_variable(variable.c_str()), variable});
    }
  }
  if (const char* devices = std::getenv(kVisibleDevices)) {
    choices.offer({Source::Environment, "gpu_ids", devices, kVisibleDevices});
  }
  if (job.launched && job.size) {
    choices.offer({Source::Environment, "num_processes", std::to_string(*job.size), "mpirun's -np"});
  }
}

/// The config files are the first to need the encoding, so it is exported before the other flags.
void export_text_encoding(const Choices& choices, CommandLine& line) {
  if (const auto offer = choices.find("text_encoding")) {
    ::setenv(kTextEncodingVariable, offer->value.c_str(), 1);
    if (line.built_in == nullptr) {
      line.notes.emplace_back(
          "--text_encoding applies to the config files alone, since the program reads its own data.");
    }
  }
  std::ignore = text_encoding(); // An unknown name is refused even if no file is read.
}

/// Returns the file that was read, or an empty path.
fs::path read_accelerate_config(const Entries& flags, const Job& job, CommandLine& line, Choices& choices) {
  if (const auto named = choices.find("config_file")) {
    fs::path path = expand_home(named->value);
    if (path != kNoFile) {
      choices.name_file(Source::AccelerateFile, path);
      read_accelerate_file(read_yaml(path), choices);
    }
    return path;
  }
  fs::path path = default_config_path();
  // accelerate skips it under --cpu too.
  if (std::error_code ignored; !fs::is_regular_file(path, ignored) || !value_of(flags, "cpu").empty()) {
    return {};
  }
  const std::string name = "accelerate's default config " + path.string();
  if (job.launched && (!job.size || job.size != job.local_size)) {
    line.notes.push_back(name + " is not read, since machines may differ in theirs. Name one with --config_file.");
    return {};
  }
  const std::string remedy = fmt::format(" To run without that file, pass --config_file {}.", kNoFile);
  Entries entries;
  try {
    entries = read_yaml(path);
  } catch (const InputError& error) {
    throw InputError(fmt::format("accelerate's default config {}{}", error.what(), remedy));
  }
  choices.name_file(Source::AccelerateFile, name, remedy);
  read_accelerate_file(entries, choices);
  return path;
}

void read_deepspeed_config(const fs::path& accelerate_config, std::optional<int> ranks, Choices& choices) {
  const auto named = choices.find("deepspeed_config_file");
  if (!named || named->value == kNoFile) {
    return;
  }
  fs::path path = expand_home(named->value);
  if (std::error_code ignored; named->source == Source::AccelerateFile && !fs::exists(path, ignored)) {
    path = accelerate_config.parent_path() / path;
    if (!fs::exists(path, ignored)) {
      choices.refuse(named->source, named->key,
                     fmt::format("names {}, which is neither in this folder nor beside that file.", named->value));
    }
  }
  choices.name_file(Source::DeepSpeedFile, path);
  read_deepspeed_file(read_json(path), ranks, choices);
}

/// Returns no GPU where those that are visible stay so.
std::vector<std::string> chosen_gpus(const Choices& choices) {
  const auto offer = choices.find("gpu_ids");
  if (!offer || offer->source == Source::Environment) {
    return {};
  }
  // People answer accelerate's question with "[0, 1]" too.
  std::string text = offer->value;
  std::ranges::replace_if(text, [](char letter) { return letter == ',' || letter == '[' || letter == ']'; }, ' ');
  std::vector<std::string> ids;
  std::istringstream words(text);
  for (std::string id; words >> id;) {
    ids.push_back(id);
  }
  if (ids.size() == 1 && lower_case(ids.front()) == "all") {
    return {};
  }
  const auto is_valid = [&](const std::string& id) {
    const bool is_number = id.find_first_not_of("0123456789") == std::string::npos;
    return (is_number || id.starts_with("GPU-") || id.starts_with("MIG-")) && std::ranges::count(ids, id) == 1;
  };
  if (ids.empty() || !std::ranges::all_of(ids, is_valid)) {
    choices.refuse(offer->source, offer->key,
                   fmt::format(R"(cannot be "{}": give all, or each GPU's number once, as in 0,1.)", offer->value));
  }
  return ids;
}

int count_visible_gpus() {
  constexpr auto kCuda = c10::DeviceType::CUDA;
  return c10::impl::hasDeviceGuardImpl(kCuda)
             ? static_cast<unsigned char>(c10::impl::getDeviceGuardImpl(kCuda)->deviceCount())
             : 0;
}

/// Returns nothing under an MPI launcher that does not tell the number of ranks.
std::optional<int> count_ranks(const Choices& choices, int listed_gpus, const Job& job) {
  if (const auto count = choices.count("num_processes"); count || job.launched) {
    return count;
  }
  const auto type = choices.find("distributed_type");
  if (type && is_among(type->value, "no multi_cpu")) {
    return 1;
  }
  // A rehearsal sees no GPU, and has been told of its ranks if there are several.
  if (listed_gpus > 0 || !type || rehearsing()) {
    return std::max(1, listed_gpus);
  }
  const auto device = choices.find("device");
  const bool wants_gpus = !device || !is_among(lower_case(device->value), "cpu sim");
  if (const auto obstacle = wants_gpus ? offload::cuda_unavailable() : std::nullopt;
      obstacle && !obstacle->remedy.empty()) {
    return 1; // Its engine says what to install.
  }
  const int visible = wants_gpus ? count_visible_gpus() : 0;
  if (visible == 0 && type->value == "multi_gpu") {
    choices.refuse(type->source, type->key,
                   "asks for a rank on each GPU, and the run has no GPU. Pass --num_processes for ranks without one.");
  }
  return std::max(1, visible);
}

void check_machines(Choices& choices, const fs::path& accelerate_config, const Job& job) {
  const int machines = choices.count("num_machines").value_or(1);
  const auto hostfile = choices.find("hostfile");
  if (machines == 1 || job.launched) {
    for (const auto& offer : {machines == 1 ? std::nullopt : choices.find("num_machines"), hostfile}) {
      if (offer) {
        choices.unneeded(offer->source, offer->key,
                         job.launched ? "mpirun has placed the ranks" : "there is one machine");
      }
    }
    return;
  }
  const int ranks = choices.count("num_processes").value_or(machines);
  const bool is_default = !accelerate_config.empty() && !choices.find("config_file");
  const Offer offer = *choices.find("num_machines");
  choices.refuse(offer.source, offer.key,
                 fmt::format("is {}, and it is mpirun that starts ranks on several machines. On one of them, run "
                             "`mpirun -np {} -N {} --hostfile {} dt_launch{} ...`, with your arguments for the dots{}.",
                             machines, ranks, ((ranks - 1) / machines) + 1, hostfile ? hostfile->value : "HOSTS",
                             is_default ? " --config_file " + accelerate_config.string() : "",
                             hostfile ? "" : " and a machine's name on each line of the file HOSTS"));
}

void take_setting(const Offer& offer, const Choices& choices, CommandLine& line) {
  if (offer.flag == "mixed_precision" && lower_case(offer.value) == "fp8") {
    choices.refuse(offer.source, offer.key, "is fp8, which is not supported. The nearest is --mixed_precision bf16.");
  }
  try {
    Config().set(offer.flag, offer.value);
  } catch (const InputError& error) {
    if (offer.source == Source::Flags) {
      throw;
    }
    choices.refuse(offer.source, offer.key, fmt::format("is refused: {}", error.what()));
  }
  line.settings.emplace(offer.flag, offer.value);
}

void take_trainer_flag(const Offer& offer, Choices& choices, CommandLine& line) {
  const po::options_description known =
      line.built_in != nullptr ? line.built_in->describe_flags() : po::options_description();
  if (known.find_nothrow(offer.flag, /*approx=*/false) == nullptr) {
    if (offer.flag == "gradient_checkpointing") { // Only this flag leaves the result as it is.
      choices.unneeded(offer.source, offer.key, "the program decides what it recomputes");
      return;
    }
    const bool is_block = offer.key == "scheduler"; // Its type cannot be "auto".
    choices.refuse(
        offer.source, offer.key,
        fmt::format("stands for a trainer's --{}, which dt cannot set in this program. Set it there, and {}.",
                    offer.flag, is_block ? "remove this block" : R"(give "auto" here or leave it out)"));
  }
  po::parsed_options parsed(&known, po::command_line_style::allow_long);
  parsed.options.emplace_back(offer.flag, offer.value.empty() ? std::vector<std::string>() : std::vector{offer.value});
  try {
    po::store(parsed, line.flags);
  } catch (const po::error&) {
    choices.refuse(offer.source, offer.key,
                   fmt::format(R"(cannot be "{}": give a value for --{}.)", offer.value, offer.flag));
  }
}

} // namespace

void configure(CommandLine& line, const Entries& flags, Choices choices, const Job& job) {
  read_flags(flags, choices);
  line.dry_run = choices.find("dry_run").has_value();
  if (line.dry_run && line.built_in == nullptr && !line.python) {
    throw InputError(
        fmt::format("--dry_run works for built-in programs and Python scripts: {} cannot be rehearsed "
                    "without running it. To see whether it fits, let it take one step, on --device sim "
                    "with --device_memory if the GPU is not at hand.",
                    line.command.front()));
  }
  line.dry_run_steps = choices.count("dry_run_steps");
  if (line.dry_run_steps && !(line.dry_run && line.python)) {
    throw InputError(
        line.dry_run
            ? "--dry_run_steps is for Python scripts. A built-in program rehearses all its phases, so leave it out."
            : "--dry_run_steps needs --dry_run. Add that, or leave it out.");
  }
  read_environment(job, choices);
  export_text_encoding(choices, line);
  const fs::path accelerate_config = read_accelerate_config(flags, job, line, choices);
  if (const auto type = choices.find("distributed_type"); type && type->value == "fsdp") {
    choices.offer({Source::Implied, "zero_stage", "3", type->key});
  }
  check_machines(choices, accelerate_config, job);

  const std::vector<std::string> gpus = chosen_gpus(choices);
  if (!gpus.empty()) {
    line.gpu_ids = fmt::to_string(fmt::join(gpus, ","));
  }
  line.threads = choices.count("num_cpu_threads_per_process");
  line.num_processes = count_ranks(choices, static_cast<int>(gpus.size()), job);
  read_deepspeed_config(accelerate_config, line.num_processes, choices);

  for (const Offer& offer : choices.winners()) {
    if (!offer.objection.empty()) {
      choices.refuse(offer.source, offer.key, "is not supported: " + offer.objection + ".");
    }
    if (offer.source == Source::Environment || is_among(offer.flag, kOfLauncher)) {
      continue;
    }
    if (is_setting(offer.flag)) {
      take_setting(offer, choices, line);
    } else if (offer.source != Source::Flags || offer.key != offer.flag) { // Else the parser has stored it.
      take_trainer_flag(offer, choices, line);
    }
  }
  std::ranges::move(choices.notes(), std::back_inserter(line.notes));
}

} // namespace dt::launcher
