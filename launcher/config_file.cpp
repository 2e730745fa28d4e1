#include "launcher/config_file.h"

#include <dt/errors.h>

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>
#include <utility>

#include "base/files.h"
#include "base/text_encoding.h"

namespace dt::launcher {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

// These limits are far above any real config. They stop a model named by mistake, and a YAML alias that holds itself.
constexpr std::uintmax_t kMostBytes = 1 << 20;
constexpr int kMostDepth = 16;
constexpr std::size_t kMostEntries = 4096;

[[noreturn]] void refuse(const fs::path& path, const std::string& fault) {
  throw InputError(path.string() + " " + fault);
}

std::string read_config(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) {
    refuse(path, "does not exist. Check the path; a relative one starts at " + fs::current_path(error).string() + ".");
  }
  if (!fs::is_regular_file(path, error)) {
    refuse(path, "is not a plain file. Each rank reads the config for itself, so a folder or a pipe will not do.");
  }
  if (fs::file_size(path, error) > kMostBytes) {
    refuse(path, "is over 1 MiB, so it is no config file. Check the path.");
  }
  if (::access(path.c_str(), R_OK) != 0) {
    refuse(path, "cannot be read. Check its permissions.");
  }
  std::string text;
  try {
    text = decode_text(read_file(path));
  } catch (const InputError& cause) {
    refuse(path, std::string("cannot be read: ") + cause.what() + ".");
  }
  if (text.find_first_not_of(" \t\n") == std::string::npos) {
    refuse(path, "is empty. Check the path, or save the file again.");
  }
  if (text.starts_with("```")) {
    refuse(path, "starts with a Markdown fence. Remove the lines with ```.");
  }
  // Text copied from a web page is often indented with no-break spaces.
  for (std::size_t at = 0; (at = text.find("\xC2\xA0", at)) != std::string::npos;) {
    text.replace(at, 2, " ");
  }
  return text;
}

void check_size(const fs::path& path, int depth, std::size_t entries) {
  if (depth > kMostDepth || entries > kMostEntries) {
    refuse(path, "is too large or too deeply nested for a config file. Check the path.");
  }
}

void check_new(const fs::path& path, std::set<std::string>& seen, const std::string& name) {
  if (!seen.insert(name).second) {
    refuse(path, "has the key \"" + name + "\" twice in one block. Keep one.");
  }
}

void flatten(const fs::path& path, const YAML::Node& block, const std::string& prefix, int depth, Entries& entries) {
  std::set<std::string> seen;
  for (const auto& member : block) {
    check_size(path, depth, entries.size());
    const std::string key = prefix + member.first.Scalar();
    check_new(path, seen, key);
    const YAML::Node& node = member.second;
    if (node.IsMap() && node.size() > 0) {
      flatten(path, node, key + ".", depth + 1, entries);
      continue;
    }
    std::string value = node.IsScalar() ? node.Scalar() : "";
    for (std::size_t i = 0; node.IsSequence() && i < node.size(); ++i) {
      value += (i == 0 ? "" : ",") + (node[i].IsScalar() ? node[i].Scalar() : "...");
    }
    entries.push_back({key, value});
  }
}

std::string text_of(const Json& value) {
  if (value.is_array()) {
    std::string text;
    for (const Json& item : value) {
      text += (text.empty() ? "" : ",") + text_of(item);
    }
    return text;
  }
  // Counts are often written as 1e3.
  if (value.is_number_float() && std::abs(value.get<double>()) < 1e15 && std::fmod(value.get<double>(), 1) == 0) {
    return std::to_string(value.get<std::int64_t>());
  }
  return value.is_string() ? value.get<std::string>() : value.empty() ? "" : value.dump();
}

void flatten(const Json& block, const std::string& prefix, Entries& entries) {
  for (const auto& [name, value] : block.items()) {
    if (value.is_object() && !value.empty()) {
      flatten(value, prefix + name + ".", entries);
    } else {
      entries.push_back({prefix + name, text_of(value)});
    }
  }
}

/// At a stray comma yaml-cpp finds empty documents without end, and LoadAll would fill the memory with them.
class RequireProgress final : public YAML::EventHandler {
 public:
  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(start_, mark.pos) == mark.pos) {
      throw YAML::ParserException(mark, "a value cannot start with this character");
    }
  }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnAlias(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnScalar(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                const std::string& /*value*/) override {}
  void OnSequenceStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                       YAML::EmitterStyle::value /*style*/) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {}
  void OnMapEnd() override {}

 private:
  int start_ = -1;
};

std::vector<YAML::Node> load_documents(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  RequireProgress handler;
  while (parser.HandleNextDocument(handler)) {
  }
  return YAML::LoadAll(text);
}

} // namespace

Entries read_yaml(const fs::path& path) {
  std::vector<YAML::Node> documents;
  try {
    documents = load_documents(read_config(path));
  } catch (const YAML::Exception& error) {
    refuse(path, "is not valid YAML at line " + std::to_string(error.mark.line + 1) + ": " + error.msg +
                     ". Check the quotes, and indent with spaces.");
  }
  const auto is_null = [](const YAML::Node& document) { return document.IsNull(); };
  const auto first = std::ranges::find_if_not(documents, is_null);
  if (first == documents.end() || !first->IsMap()) {
    refuse(path, "holds no settings. It should have lines such as \"num_processes: 2\".");
  }
  if (!std::all_of(first + 1, documents.end(), is_null)) {
    refuse(path, "holds several YAML documents. Keep one.");
  }
  Entries entries;
  flatten(path, *first, "", 0, entries);
  return entries;
}

Entries read_json(const fs::path& path) {
  std::vector<std::set<std::string>> open_blocks;
  std::size_t count = 0;
  const auto check = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    check_size(path, depth, ++count);
    if (event == Json::parse_event_t::object_start) {
      open_blocks.emplace_back();
    } else if (event == Json::parse_event_t::object_end) {
      open_blocks.pop_back();
    } else if (event == Json::parse_event_t::key) {
      check_new(path, open_blocks.back(), parsed.get<std::string>());
    }
    return true;
  };
  Json root;
  try {
    root = Json::parse(read_config(path), check, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string message = error.what();
    refuse(path, "is not valid JSON:" + message.substr(message.find(']') + 1) +
                     ". Look there for a stray comma, or for quotes that are not plain double ones.");
  }
  if (!root.is_object()) {
    refuse(path, R"(holds no settings. It should be one object, such as {"zero_optimization": {"stage": 2}}.)");
  }
  Entries entries;
  flatten(root, "", entries);
  return entries;
}

std::string value_of(const Entries& entries, std::string_view key) {
  const auto found = std::ranges::find(entries, key, &Entry::key);
  return found == entries.end() ? "" : found->value;
}

} // namespace dt::launcher
