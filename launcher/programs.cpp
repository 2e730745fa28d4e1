#include "launcher/programs.h"

#include <dt/errors.h>

#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "base/spelling.h"

namespace dt::launcher {
namespace {

namespace fs = std::filesystem;

const Program* built_in_for(const fs::path& script, std::span<const Program> programs) {
  for (const Program& program : programs) {
    const auto found = std::ranges::find(program.script_names, script.filename().string());
    if (found != program.script_names.end()) {
      return program.as_scripts.empty() ? &program : &program.as_scripts.at(found - program.script_names.begin());
    }
  }
  return nullptr;
}

/// Tells whether `name` is one of diffusers' training scripts, with or without its ending.
bool is_diffusers_script(const fs::path& name) {
  constexpr auto kStems =
      std::to_array<std::string_view>({"train_controlnet", "train_controlnet_sdxl", "train_controlnet_sd3"});
  constexpr auto kFamilies = std::to_array<std::string_view>(
      {"train_dreambooth", "train_text_to_image", "train_t2i_adapter", "train_instruct_pix2pix",
       "train_custom_diffusion", "train_unconditional", "textual_inversion"});
  const std::string stem = name.stem();
  return (std::ranges::count(kStems, stem) > 0 && name != "./" + stem) ||
         std::ranges::any_of(kFamilies, [&](std::string_view family) { return stem.starts_with(family); });
}

[[noreturn]] void refuse_script(const std::string& name, std::span<const Program> programs) {
  std::string covered;
  for (const Program& program : programs) {
    for (const std::string& script : program.script_names) {
      covered += (covered.empty() ? "" : ", ") + script + " (as " + program.name + ")";
    }
  }
  throw InputError(
      name + " is not a file here, and dt has no built-in program for it yet. Of diffusers' scripts, it runs only " +
      covered + ".");
}

} // namespace

const Program* find_program(const std::string& name, std::span<const Program> programs) {
  if (std::error_code ignored; fs::is_regular_file(name, ignored)) {
    return nullptr;
  }
  std::vector<std::string> names;
  for (const Program& program : programs) {
    if (program.name == name) {
      return &program;
    }
    names.push_back(program.name);
    names.insert(names.end(), program.script_names.begin(), program.script_names.end());
  }
  if (const Program* built_in = built_in_for(name, programs)) {
    return built_in;
  }
  if (is_diffusers_script(name) && built_in_for(name + ".py", programs) == nullptr) {
    refuse_script(name, programs);
  }
  const auto guess = nearest(name, names);
  throw InputError("\"" + name + "\" is neither a file nor a built-in program. " +
                   (guess ? "Did you mean " + *guess + "?" : list_programs(programs)));
}

void check_runnable(const std::string& file, bool by_python) {
  if (::access(file.c_str(), by_python ? R_OK : X_OK) != 0) {
    throw InputError(file + (by_python ? " is not readable. Allow that with chmod +r."
                                       : " is not executable. If it is a program, allow that with chmod +x."));
  }
}

std::string list_programs(std::span<const Program> programs) {
  std::string names;
  for (const Program& program : programs) {
    names += program.name + ", ";
  }
  return "dt_launch runs " + names + "or a script or program of your own by its path; see dt_launch --help.";
}

} // namespace dt::launcher
