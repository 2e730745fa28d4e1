#pragma once

#include <optional>
#include <string>

#include "runtime/plan/search.h"

namespace dt::runtime {

/// Plan::json. Of a verdict without a record, it holds the choices alone.
[[nodiscard]] std::string to_json(const Question& question, const Verdict& verdict);

/// Plan::summary.
[[nodiscard]] std::string summarize(const Question& question, const Verdict& verdict);

struct StoredPlan {
  std::optional<bool> fits;
  int ranks = 0;
  std::int64_t trained_elements = 0;
  Setup setup;
};

/// Undoes to_json, with the choices laid over `asked`. Empty for a text that is no plan of a known version.
[[nodiscard]] std::optional<StoredPlan> from_json(const std::string& text, const Config& asked);

} // namespace dt::runtime
