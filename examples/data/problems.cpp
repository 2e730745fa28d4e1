#include "examples/data/problems.h"

#include <system_error>

#include "base/files.h"

namespace dt::examples {

std::string indented_list(const std::vector<std::string>& items, std::size_t most, const std::filesystem::path& file,
                          bool writes) {
  std::string shown;
  std::string all;
  for (std::size_t i = 0; i < items.size(); ++i) {
    shown += i < most ? "\n  " + items[i] : "";
    all += items[i] + '\n';
  }
  if (items.size() <= most) {
    return shown;
  }
  try {
    if (writes) {
      write_file(file, all);
    }
  } catch (const std::system_error&) {
    return indented_list(items, items.size(), file, false);
  }
  return shown + "\n  and " + std::to_string(items.size() - most) + " more. All are listed in " + file.string() + ".";
}

std::string report_of(const Problems& problems, const std::filesystem::path& folder, bool writes) {
  constexpr std::size_t kMostOnScreen = 40;
  if (problems.size() == 1) {
    return problems[0];
  }
  return "the data has " + std::to_string(problems.size()) +
         " faults:" + indented_list(problems, kMostOnScreen, folder / kReportName, writes);
}

} // namespace dt::examples
