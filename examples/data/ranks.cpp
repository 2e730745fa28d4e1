#include "examples/data/ranks.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "dt/engine.h"
#include "examples/data/digest.h"

namespace dt::examples {

Share share_of_machine(Engine& engine) {
  std::vector<double> machines_with(engine.world_size()); // By local rank.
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

std::vector<std::string> merge_lines(Engine& engine, const std::vector<std::string>& lines) {
  constexpr std::size_t kBytesInANumber = 6; // Ranks exchange doubles, which hold 53 bits.
  std::string own;
  for (const std::string& line : lines) {
    own += line + '\0';
  }
  std::vector<double> counts(engine.world_size());
  const std::size_t own_count = (own.size() + kBytesInANumber - 1) / kBytesInANumber;
  counts[engine.rank()] = static_cast<double>(own_count);
  counts = engine.all_reduce(std::move(counts), Reduction::Sum);
  const auto first = static_cast<std::size_t>(std::accumulate(counts.begin(), counts.begin() + engine.rank(), 0.0));
  std::vector<double> numbers(static_cast<std::size_t>(std::accumulate(counts.begin(), counts.end(), 0.0)));
  if (numbers.empty()) {
    return {};
  }
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::uint64_t byte = static_cast<unsigned char>(own[i]);
    numbers[first + (i / kBytesInANumber)] += static_cast<double>(byte << (8 * (i % kBytesInANumber)));
  }

  std::vector<std::string> merged;
  std::unordered_set<std::string> seen = {""};
  std::string line;
  for (const double number : engine.all_reduce(std::move(numbers), Reduction::Sum)) {
    for (std::size_t i = 0; i < kBytesInANumber; ++i) {
      if (const auto byte = static_cast<char>(static_cast<std::uint64_t>(number) >> (8 * i)); byte != 0) {
        line += byte;
        continue;
      }
      if (seen.insert(line).second) {
        merged.push_back(line);
      }
      line.clear();
    }
  }
  return merged;
}

} // namespace dt::examples
