#include "examples/data/split.h"

#include <fmt/format.h>
#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <set>

#include "base/text.h"
#include "dt/errors.h"
#include "examples/data/names.h"

namespace dt::examples {
namespace {

using Paths = std::vector<std::string>;

constexpr std::size_t kMostPatterns = 4096;

template <typename Predicate>
Paths those(Paths paths, const Predicate& keep) {
  std::erase_if(paths, [&](const std::string& path) { return !keep(path); });
  return paths;
}

std::vector<std::string> parts_of(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  for (std::size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.size(), text.find_first_of(separators, start));
    if (end > start) {
      parts.emplace_back(text.substr(start, end - start));
    }
  }
  return parts;
}

/// Gives the folder with its last slash, or nothing.
std::string folder_of(const std::string& path) {
  return path.substr(0, path.rfind('/') + 1);
}

bool is_metadata(const std::string& path) {
  return is_table(path) && lower_case(std::filesystem::path(path).stem().string()) == "metadata";
}

bool is_loose(const std::string& path) {
  return has_image_extension(path) || extension_of(path) == ".txt" || extension_of(path) == ".caption";
}

enum class Naming : std::uint8_t { Train, Plain, Other };

Naming naming_of(std::string_view text) {
  constexpr auto kOthers =
      std::to_array<std::string_view>({"test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev"});
  Naming naming = Naming::Plain;
  for (const std::string& word : parts_of(text, "/-._ 0123456789")) {
    if (word == "train" || word == "training") {
      return Naming::Train;
    }
    naming = std::ranges::find(kOthers, word) == kOthers.end() ? naming : Naming::Other;
  }
  return naming;
}

/// A folder's name decides, and for a table, failing that, its own. An image of a train names no split.
Naming split_of(const std::string& path) {
  const Naming by_folder = naming_of(folder_of(path));
  return by_folder == Naming::Plain && is_table(path) ? naming_of(path) : by_folder;
}

Paths named_for_training(const Paths& paths) {
  const Paths named = those(paths, [](const std::string& path) { return split_of(path) == Naming::Train; });
  const Paths plain = those(paths, [](const std::string& path) { return split_of(path) == Naming::Plain; });
  if (named.empty() && plain.empty() && !paths.empty()) {
    throw InputError(fmt::format(R"(it has no train split, only such files as "{}". Name one with --jsonl_for_train.)",
                                 printable(paths[0])));
  }
  return named.empty() ? plain : named;
}

/// "*" stays within a folder, and "**" spans any number of them.
bool matches(const std::vector<std::string>& pattern, const std::string& path) {
  const std::vector<std::string> parts = parts_of(path, "/");
  std::vector<bool> reached(parts.size() + 1); // By how many of the path's parts are matched.
  reached[0] = true;
  for (const std::string& piece : pattern) {
    std::vector<bool> next(reached.size());
    for (std::size_t i = 0; i < reached.size(); ++i) {
      next[i] = piece == "**" ? reached[i] || (i > 0 && next[i - 1])
                              : i > 0 && reached[i - 1] && fnmatch(piece.c_str(), parts[i - 1].c_str(), 0) == 0;
    }
    reached = std::move(next);
  }
  return reached.back();
}

YAML::Node member(const YAML::Node& block, const char* key) {
  return block.IsMap() && block[key] ? block[key] : YAML::Node();
}

/// Gives a list's items, or a value alone.
std::vector<YAML::Node> items_of(const YAML::Node& node) {
  if (node.IsSequence()) {
    return {node.begin(), node.end()};
  }
  return node.IsNull() ? std::vector<YAML::Node>() : std::vector{node};
}

std::vector<YAML::Node> configs_in(std::string_view card) {
  card = trimmed(card);
  const std::string head(card.substr(0, card.find("\n---")));
  if (!head.starts_with("---") || head.find("\nconfigs:") == std::string::npos) {
    return {};
  }
  try {
    return items_of(member(YAML::Load(head), "configs"));
  } catch (const YAML::Exception& error) {
    throw InputError(fmt::format("the YAML at the top of its README.md is wrong at line {}: {}. Mend it.",
                                 error.mark.line + 1, printable(error.msg)));
  }
}

YAML::Node choose_config(const std::vector<YAML::Node>& configs, const std::string& wanted) {
  std::string names;
  for (const YAML::Node& config : configs) {
    const std::string name = member(config, "config_name").Scalar();
    const bool is_default = name == "default" || configs.size() == 1 || member(config, "default").as<bool>(false);
    if (wanted.empty() ? is_default : name == wanted) {
      return config;
    }
    names += names.size() < 1000 ? fmt::format(R"({}"{:.80}")", names.empty() ? "" : ", ", printable(name)) : "";
  }
  throw InputError(fmt::format(R"(it has no configuration "{}". Choose one of {} with --dataset_config_name.)",
                               wanted.empty() ? "default" : printable(wanted), names));
}

/// Gives nothing if the configuration lists no files.
Paths train_patterns(const YAML::Node& config) {
  Paths patterns;
  const std::vector<YAML::Node> entries = items_of(member(config, "data_files"));
  for (const YAML::Node& entry : entries) {
    if (!entry.IsMap() || member(entry, "split").Scalar() == "train") {
      for (const YAML::Node& pattern : items_of(entry.IsMap() ? member(entry, "path") : entry)) {
        patterns.push_back(pattern.Scalar());
      }
    }
    if (patterns.size() > kMostPatterns) {
      throw InputError("its README.md lists more than 4096 patterns of files. Use fewer, with * in them.");
    }
  }
  if (patterns.empty() && !entries.empty()) {
    throw InputError(fmt::format(R"(it has no train split, only such as "{}". Name a file with --jsonl_for_train.)",
                                 printable(member(entries[0], "split").Scalar())));
  }
  return patterns;
}

Paths matching(const Paths& files, const std::string& folder, const Paths& patterns) {
  std::set<std::string> found;
  for (const std::string& text : patterns) {
    std::vector<std::string> pattern = parts_of(folder + '/' + text, "/");
    std::erase(pattern, ".");
    const Paths some = those(files, [&](const std::string& path) { return matches(pattern, path); });
    if (some.empty()) {
      throw InputError(
          fmt::format(R"(no file matches "{}", which its README.md lists. Fetch them, or mend it.)", printable(text)));
    }
    found.insert(some.begin(), some.end());
  }
  // Images take their columns from the list beside them, whether or not a pattern names it.
  std::set<std::string> folders;
  for (const std::string& image : those({found.begin(), found.end()}, has_image_extension)) {
    folders.insert(folder_of(image));
  }
  for (const std::string& list : those(files, is_metadata)) {
    if (folders.contains(folder_of(list))) {
      found.insert(list);
    }
  }
  return {found.begin(), found.end()};
}

/// Names such as "train-00002-of-00005.parquet" say how many there should be.
void check_shards(const Paths& tables) {
  constexpr std::size_t kDigits = 5;
  std::map<std::pair<std::string, int>, int> counts;
  for (const std::string& path : tables) {
    const std::size_t middle = path.rfind("-of-");
    int total = 0;
    if (middle != std::string::npos && middle >= kDigits && path.size() >= middle + 4 + kDigits &&
        std::from_chars(&path[middle + 4], &path[middle + 4 + kDigits], total).ec == std::errc()) {
      ++counts[{path.substr(0, middle - kDigits), total}];
    }
  }
  for (const auto& [series, count] : counts) {
    if (count < series.second) {
      throw InputError(fmt::format(R"(it has only {} of the {} files "{}*". Fetch the rest, or name one file with )"
                                   "--jsonl_for_train.",
                                   count, series.second, printable(series.first)));
    }
  }
}

/// A folder's lists come before parquet files, and those before other tables.
Paths tables_among(const Paths& files) {
  Paths tables;
  std::set<std::string> folders;
  for (const char* extension : {".jsonl", ".csv", ".tsv", ".parquet"}) {
    for (const std::string& list : those(files, is_metadata)) {
      if (extension_of(list) == extension && folders.insert(folder_of(list)).second) {
        tables.push_back(list);
      }
    }
  }
  std::ranges::sort(tables);
  tables = tables.empty() ? those(files, is_parquet) : tables;
  return tables.empty() ? those(files, is_table) : tables;
}

[[noreturn]] void refuse_empty(const Paths& files) {
  const auto has = [&](std::string_view extension) {
    return std::ranges::any_of(files, [&](const std::string& path) { return extension_of(path) == extension; });
  };
  if (has(".arrow")) {
    throw InputError("it is in Arrow's own format. Write it as parquet, with the `datasets` library's to_parquet().");
  }
  if (has(".zip") || has(".tar") || has(".gz")) {
    throw InputError("its files are in archives. Unpack them, and name that folder.");
  }
  throw InputError(
      R"(it holds no metadata.jsonl, metadata.csv, parquet file or image. A metadata.jsonl has one object a line, such )"
      R"(as {"file_name": "1.png", "conditioning_image": "edges/1.png", "text": "a caption"}.)");
}

} // namespace

Split find_train_split(const Paths& all_files, std::string_view card, const std::string& config_name) {
  const Paths visible =
      those(all_files, [](const auto& path) { return std::ranges::none_of(parts_of(path, "/"), is_litter); });
  std::string folder;
  Paths patterns;
  if (const std::vector<YAML::Node> configs = configs_in(card); !configs.empty()) {
    const YAML::Node config = choose_config(configs, config_name);
    folder = member(config, "data_dir").Scalar();
    patterns = train_patterns(config);
  } else if (!config_name.empty() && config_name != "default") {
    folder = config_name;
    if (std::ranges::none_of(visible, [&](const std::string& path) { return path.starts_with(folder + '/'); })) {
      throw InputError(fmt::format(R"(it has no configuration or folder "{}". Leave --dataset_config_name out.)",
                                   printable(config_name)));
    }
  }

  const bool listed = !patterns.empty();
  const Paths files = listed || !folder.empty() ? matching(visible, folder, listed ? patterns : Paths{"**"}) : visible;
  Split split{.tables = tables_among(files)};
  if (!listed) {
    const Paths top =
        those(split.tables, [](const auto& path) { return is_metadata(path) && folder_of(path).empty(); });
    split.tables = top.empty() ? named_for_training(split.tables) : top;
  }
  check_shards(split.tables);
  if (split.tables.empty()) {
    const Paths images = those(files, has_image_extension);
    if (images.empty()) {
      refuse_empty(files);
    }
    std::set<std::string> folders;
    for (const std::string& image : listed ? images : named_for_training(images)) {
      folders.insert(folder_of(image));
    }
    split.loose_files =
        those(files, [&](const auto& path) { return is_loose(path) && folders.contains(folder_of(path)); });
  } else if (!is_parquet(split.tables[0]) || is_metadata(split.tables[0])) {
    const bool whole = folder_of(split.tables[0]).empty() && split_of(split.tables[0]) == Naming::Plain;
    split.loose_files = those(visible, [&](const std::string& path) {
      return has_image_extension(path) && (whole || split_of(path) != Naming::Other);
    });
  }
  return split;
}

} // namespace dt::examples
