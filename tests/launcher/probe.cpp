#include "tests/launcher/probe.h"

#include <dt/errors.h>

#include <ATen/Parallel.h>
#include <fmt/ranges.h>
#include <boost/program_options/value_semantic.hpp>

#include <cstdio>
#include <cstdlib>
#include <map>

#include "base/environment.h"
#include "base/settings.h"
#include "launcher/cores.h"

namespace dt::launcher {
namespace {

namespace po = boost::program_options;
using Words = std::vector<std::string>;

po::options_description describe_flags() {
  po::options_description flags("Probe flags");
  auto add = flags.add_options();
  add("learning_rate", po::value<double>()->default_value(0.5), "A number.");
  add("output_dir", po::value<std::string>(), "A text.");
  add("prompts", po::value<Words>()->multitoken()->default_value({}, ""), "Several texts.");
  add("refuse", po::bool_switch(), "Fail on every rank.");
  for (const char* name : {"max_grad_norm", "adam_beta1", "adam_beta2", "adam_epsilon", "adam_weight_decay"}) {
    add(name, po::value<double>(), "As a trainer's.");
  }
  for (const char* name : {"train_batch_size", "lr_warmup_steps", "max_train_steps", "num_train_epochs"}) {
    add(name, po::value<std::int64_t>(), "As a trainer's.");
  }
  add("lr_scheduler", po::value<std::string>(), "As a trainer's.");
  add("gradient_checkpointing", po::bool_switch(), "As a trainer's.");
  return flags;
}

std::string text_of(const boost::any& value) {
  if (const auto* number = boost::any_cast<double>(&value)) {
    return fmt::to_string(*number);
  }
  if (const auto* count = boost::any_cast<std::int64_t>(&value)) {
    return fmt::to_string(*count);
  }
  const auto* text = boost::any_cast<std::string>(&value);
  return text != nullptr ? *text : "given";
}

/// Every flag and setting that is not at its default, and the GPUs.
std::map<std::string, std::string> given_values(const po::variables_map& flags) {
  std::map<std::string, std::string> given;
  for (const auto& [name, value] : flags) {
    if (!value.defaulted()) {
      given[name] = text_of(value.value());
    }
  }
  for (const Setting& setting : settings()) {
    if (const char* value = std::getenv(setting.variable().c_str())) {
      given[std::string(setting.name)] = value;
    }
  }
  if (const char* gpus = std::getenv("CUDA_VISIBLE_DEVICES")) {
    given["gpus"] = gpus;
  }
  if (const char* dry_run = std::getenv("DT_DRY_RUN")) {
    given["dry_run"] = dry_run;
  }
  return given;
}

void run(const po::variables_map& flags, const Config& config) {
  if (flags["refuse"].as<bool>()) {
    throw InputError("the probe refuses");
  }
  const Cpus cpus = is_set("OMP_PROC_BIND") ? initial_cpus() : current_cpus(); // OpenMP pins this thread to one.
  fmt::print(R"({{"rank": {}, "cpus": [{}], "threads": {}, "zero_stage": {}, "prompts": {}, "given": {}}}{})",
             Job::from_environment().rank, fmt::join(cpus, ", "), at::get_num_threads(), config.zero_stage.value_or(-1),
             flags["prompts"].as<Words>(), given_values(flags), '\n');
  std::fflush(stdout);
}

} // namespace

std::vector<dt::Program> probe_programs() {
  return {{"probe", "Prints what it was given.", {"train_probe_flux.py"}, describe_flags, run}};
}

} // namespace dt::launcher
