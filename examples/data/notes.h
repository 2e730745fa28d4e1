#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace dt::examples {

/// Gathers what the readers of data pass over, guess at or borrow, so that the start of a run can say so.
class Notes {
 public:
  /// `remark` is one or more sentences that speak of "these" files or folders, and `name` is one of those.
  void add(const std::string& remark, std::string name);

  /// Gives a paragraph for each remark, with the first of its names. If that leaves some out, all are put into `file`
  /// by the rank that `writes`.
  [[nodiscard]] std::vector<std::string> paragraphs(const std::filesystem::path& file, bool writes) const;

  /// Gives each remark with all of its names, in the order in which the remarks were first made.
  [[nodiscard]] const auto& remarks() const { return remarks_; }

 private:
  std::vector<std::pair<std::string, std::vector<std::string>>> remarks_;
};

} // namespace dt::examples
