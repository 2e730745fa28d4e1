#include "examples/data/ranks.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <sstream>
#include <unordered_set>

#include "dt/engine.h"
#include "examples/data/digest.h"

namespace dt::examples {

WorkShard share_of_machine(Engine& engine) {
  std::vector<double> machines_with(engine.world_size()); // The index is the local rank.
  machines_with[engine.local_rank()] = 1;
  machines_with = engine.all_reduce(std::move(machines_with), Reduction::Sum);
  return {static_cast<std::size_t>(engine.local_rank()),
          static_cast<std::size_t>(std::ranges::count(machines_with, machines_with[0]))};
}

bool anywhere(Engine& engine, bool holds) {
  return engine.all_reduce({holds ? 1.0 : 0.0}, Reduction::Max)[0] > 0;
}

bool same_everywhere(Engine& engine, std::string_view text) {
  return merge_lines(engine, {digest_of(text)}).size() == 1;
}

std::exception_ptr failure_of(const std::function<void()>& work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

void fail_together(Engine& engine, const std::exception_ptr& failure) {
  if (anywhere(engine, failure != nullptr)) {
    throw SharedFailure(failure);
  }
}

std::vector<std::string> gather_bytes(Engine& engine, std::string own) {
  std::vector<double> sizes(engine.world_size());
  sizes[engine.rank()] = static_cast<double>(own.size());
  sizes = engine.all_reduce(std::move(sizes), Reduction::Sum);
  own.resize(static_cast<std::size_t>(std::ranges::max(sizes)) + 1);
  const at::Tensor rows = engine.all_gather(at::from_blob(own.data(), {std::ssize(own)}, at::kByte));
  std::vector<std::string> all;
  for (const double size : sizes) {
    all.emplace_back(static_cast<const char*>(rows.const_data_ptr()) + (all.size() * own.size()),
                     static_cast<std::size_t>(size));
  }
  return all;
}

std::vector<std::string> merge_lines(Engine& engine, const std::vector<std::string>& lines) {
  std::string own;
  for (const std::string& line : lines) {
    own += line + '\0';
  }
  std::vector<std::string> merged;
  std::unordered_set<std::string> seen = {""};
  for (const std::string& text : gather_bytes(engine, std::move(own))) {
    std::istringstream stream(text);
    for (std::string line; std::getline(stream, line, '\0');) {
      if (seen.insert(line).second) {
        merged.push_back(line);
      }
    }
  }
  return merged;
}

} // namespace dt::examples
