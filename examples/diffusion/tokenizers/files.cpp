#include "examples/diffusion/tokenizers/files.h"

#include "base/files.h"
#include "base/json.h"
#include "dt/errors.h"

namespace dt::diffusion::text {

void reject(const std::filesystem::path& path, const std::string& problem) {
  throw InputError(path.string() + " " + problem + ". Fetch the tokenizer that belongs to the model.");
}

std::string read_file(const std::filesystem::path& path) {
  std::string contents = dt::read_file(path);
  if (is_git_lfs_pointer(contents)) {
    throw InputError(path.string() + " is a Git LFS pointer, not the file itself. Run `git lfs pull` in that folder.");
  }
  return contents;
}

void read_json(const std::filesystem::path& path, const std::function<void(const nlohmann::json&)>& read) {
  try {
    read(parse_json(read_file(path)));
  } catch (const nlohmann::json::exception& failure) {
    reject(path, std::string("is malformed (") + failure.what() + ")");
  }
}

} // namespace dt::diffusion::text
