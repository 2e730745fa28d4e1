#include "examples/diffusion/files/source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "dt/errors.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/files/vocabulary.h"
#include "examples/diffusion/tokenizers/tokenizer.h"

namespace dt::examples {

const Part& ModelSource::part(const std::string& name) const {
  TORCH_CHECK(has(name), "this pipeline has no part \"", name, "\"");
  return parts_.at(name);
}

std::unique_ptr<diffusion::Tokenizer> ModelSource::open_tokenizer(const std::string& name,
                                                                  const std::vector<std::string>& added) const {
  const Part& tokenizer = part(name);
  if (tokenizer.describe_only && !has_vocabulary(files_in(tokenizer.path))) {
    return diffusion::stand_in_tokenizer(added.size());
  }
  try {
    return open_tokenizer_files(tokenizer.tokenizer_files, tokenizer.path, *family_->find(name), added);
  } catch (const InputError& error) {
    findings_->problems.emplace_back(error.what());
    return diffusion::stand_in_tokenizer(added.size());
  }
}

void ModelSource::verify() const {
  std::vector<std::string> lines;
  for (const std::string& problem : findings_->problems) {
    for (std::size_t start = 0; start < problem.size();) {
      std::string line = problem.substr(start, problem.find('\n', start) - start);
      start += line.size() + 1;
      if (std::ranges::find(lines, line) == lines.end()) {
        lines.push_back(std::move(line));
      }
    }
  }
  if (lines.empty()) {
    return;
  }
  throw InputError(lines.size() == 1 ? lines[0]
                                     : fmt::format("the model's files have {} faults:\n  {}", lines.size(),
                                                   fmt::join(lines, "\n  ")));
}

} // namespace dt::examples
