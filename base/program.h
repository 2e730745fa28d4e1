#pragma once

#include <boost/program_options/options_description.hpp>
#include <boost/program_options/variables_map.hpp>

#include <functional>
#include <string>
#include <vector>

#include "dt/config.h"

namespace dt {

/// A trainer that is built into dt_launch.
struct Program {
  std::string name;
  /// --help shows this one line.
  std::string summary;
  /// The program runs in place of these scripts of diffusers, such as "train_controlnet_flux.py".
  std::vector<std::string> script_names;
  /// Returns the program's own flags, in titled groups. The runtime flags, --mixed_precision and
  /// --gradient_accumulation_steps among them, and --help are the launcher's.
  std::function<boost::program_options::options_description()> describe_flags;
  /// Runs on every rank, inside dt::run, and makes its own engine. `flags` has been through `store`, so it holds the
  /// defaults too.
  std::function<void(const boost::program_options::variables_map& flags, const Config& config)> run;
  /// These are the same program with the defaults of each of `script_names`. There are none if all have its own.
  std::vector<Program> as_scripts;
};

} // namespace dt
