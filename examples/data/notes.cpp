#include "examples/data/notes.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <system_error>

#include "base/files.h"

namespace dt::examples {

void Notes::add(const std::string& remark, std::string name) {
  const auto known = std::ranges::find_if(remarks_, [&](const auto& entry) { return entry.first == remark; });
  (known != remarks_.end() ? *known : remarks_.emplace_back(remark, 0)).second.push_back(std::move(name));
}

std::vector<std::string> Notes::paragraphs(const std::filesystem::path& file, bool writes) const {
  constexpr std::size_t kMostShown = 6;
  bool cuts = std::ranges::any_of(remarks_, [](const auto& entry) { return entry.second.size() > kMostShown; });
  if (cuts && writes) {
    std::string all;
    for (const auto& [remark, names] : remarks_) {
      all += fmt::format("{}\n  {}\n", remark, fmt::join(names, "\n  "));
    }
    try {
      write_file(file, all);
    } catch (const std::system_error&) {
      cuts = false;
    }
  }
  std::vector<std::string> result;
  for (const auto& [remark, names] : remarks_) {
    const auto shown = std::span(names).first(cuts ? std::min(names.size(), kMostShown) : names.size());
    result.push_back(fmt::format("note: {}\n  {}", remark, fmt::join(shown, ", ")));
    if (shown.size() < names.size()) {
      result.back() += fmt::format(" and {} more, which {} lists", names.size() - shown.size(), file.string());
    }
  }
  return result;
}

} // namespace dt::examples
