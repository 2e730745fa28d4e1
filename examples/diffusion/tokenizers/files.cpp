#include "examples/diffusion/tokenizers/files.h"

#include <nlohmann/json.hpp>

#include <fstream>
#include <sstream>

#include "base/files.h"
#include "dt/errors.h"

namespace dt::diffusion::text {

void reject(const std::filesystem::path& path, const std::string& problem) {
  throw InputError(path.string() + " " + problem + ". Fetch the tokenizer that belongs to the model.");
}

std::string read_file(const std::filesystem::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file || !dt::is_file(path)) {
    reject(path, "cannot be read");
  }
  std::ostringstream contents;
  contents << file.rdbuf();
  if (dt::is_git_lfs_pointer(contents.view())) {
    throw InputError(path.string() + " is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.");
  }
  return std::move(contents).str();
}

void read_json(const std::filesystem::path& path, const std::function<void(const nlohmann::json&)>& read) {
  try {
    read(nlohmann::json::parse(read_file(path)));
  } catch (const nlohmann::json::exception& failure) {
    reject(path, std::string("is malformed (") + failure.what() + ")");
  }
}

} // namespace dt::diffusion::text
