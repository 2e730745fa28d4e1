#include "examples/diffusion/models/config_file.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/text_encoding.h"
#include "dt/errors.h"

namespace dt::diffusion {
namespace {

using nlohmann::json;

// These limits are far above any real model. They stop a damaged file from overflowing a shape or building layers
// without end.
constexpr std::int64_t kMaxSize = std::int64_t{1} << 24;
constexpr std::int64_t kMaxDepth = 1024;
constexpr std::size_t kMaxBytes = 16 << 20;

/// Stores a JSON value in an option. Returns what the value should have been, or null if it fits.
struct Assign {
  const json& value;

  template <typename T>
  const char* store(T* option, bool fits, const char* expected) const {
    if (fits) {
      *option = value.get<T>();
    }
    return fits ? nullptr : expected;
  }
  [[nodiscard]] bool is_list_of(bool (json::*is_kind)() const noexcept) const {
    return value.is_array() && std::all_of(value.begin(), value.end(), std::mem_fn(is_kind));
  }

  const char* operator()(bool* option) const { return store(option, value.is_boolean(), "true or false"); }
  const char* operator()(std::int64_t* option) const {
    // Some tools write 1000 as 1000.0.
    const double number = value.is_number_float() ? value.get<double>() : NAN;
    const bool whole = value.is_number_integer() || (std::abs(number) < 0x1p53 && std::trunc(number) == number);
    return store(option, whole, "a whole number");
  }
  const char* operator()(std::optional<std::int64_t>* option) const { return (*this)(&option->emplace()); }
  const char* operator()(double* option) const { return store(option, value.is_number(), "a number"); }
  const char* operator()(std::string* option) const { return store(option, value.is_string(), "a string"); }
  const char* operator()(std::vector<std::int64_t>* option) const {
    return store(option, is_list_of(&json::is_number_integer), "a list of whole numbers");
  }
  const char* operator()(std::vector<double>* option) const {
    return store(option, is_list_of(&json::is_number), "a list of numbers");
  }
  const char* operator()(std::vector<std::string>* option) const {
    return store(option, is_list_of(&json::is_string), "a list of strings");
  }
};

template <typename T>
json to_value(const T& option) {
  return option;
}

json to_value(const std::optional<std::int64_t>& option) {
  return option ? json(*option) : json();
}

} // namespace

json read_json_object(const std::filesystem::path& path) {
  if (std::error_code error; !std::filesystem::is_regular_file(path, error)) {
    throw InputError(fmt::format("cannot read {}. Name a complete model in diffusers' format.", path.string()));
  }
  // Python writes DPM-Solver's default as -Infinity, which JSON lacks. Left out, the field has that default.
  constexpr std::string_view kNoLimit = R"("lambda_min_clipped": -Infinity)";
  std::string text = read_text(path, kMaxBytes, kUtf8);
  const std::size_t unlimited = text.find(kNoLimit);
  if (unlimited != std::string::npos) {
    text.replace(unlimited, kNoLimit.size(), R"("lambda_min_clipped": null)");
  }
  json result;
  try {
    result = parse_json(text);
  } catch (const json::exception& failure) {
    throw InputError(
        fmt::format("{} is not valid JSON ({}). Mend it or fetch it again.", path.string(), failure.what()));
  }
  if (!result.is_object()) {
    throw InputError(fmt::format("{} does not hold a JSON object. Mend it or fetch it again.", path.string()));
  }
  if (unlimited != std::string::npos) {
    result.erase("lambda_min_clipped");
  }
  return result;
}

json read_json_object(const ConfigSource& source, const std::string& name) {
  return source.text.empty() ? read_json_object(source.folder / name) : json::parse(source.text);
}

void OptionChecks::require(bool condition, const std::string& field, const std::string& problem) const {
  if (!condition) {
    throw InputError(fmt::format("{}: \"{}\" {}.", source_, field, problem));
  }
}

void OptionChecks::size(const std::string& field, std::int64_t value) const {
  require(value >= 1 && value <= kMaxSize, field, fmt::format("is {}, but must be from 1 to {}", value, kMaxSize));
}

void OptionChecks::depth(const std::string& field, std::int64_t value, std::int64_t least) const {
  require(value >= least && value <= kMaxDepth, field,
          fmt::format("is {}, but must be from {} to {}", value, least, kMaxDepth));
}

ConfigFile::ConfigFile(const ConfigSource& source, const std::string& name)
    : checks_(source.text.empty() ? (source.folder / name).string() : source.folder.string()),
      json_(std::make_shared<const json>(read_json_object(source, name))) {
  require_absent("quantization_config", "quantised weights");
}

const json* ConfigFile::find(const std::string& field) const {
  const auto found = json_->find(field);
  return found == json_->end() || found->is_null() ? nullptr : &*found;
}

void ConfigFile::read(const std::vector<Field>& fields) const {
  for (const Field& field : fields) {
    const json* value = find(field.name);
    if (value == nullptr) {
      continue;
    }
    if (const char* expected = std::visit(Assign{*value}, field.value)) {
      checks_.require(false, field.name, fmt::format("is {}, but must be {}", value->dump(), expected));
    }
  }
}

bool ConfigFile::holds_list(const std::string& field) const {
  const json* value = find(field);
  return value != nullptr && value->is_array();
}

void ConfigFile::require_one_of(const std::string& field, const std::vector<std::string>& supported) const {
  const json* value = find(field);
  if (value == nullptr) {
    return;
  }
  // Iterating over a single value gives that value.
  for (const json& entry : *value) {
    const std::string text = entry.is_string() ? entry.get<std::string>() : entry.dump();
    checks_.require(std::ranges::find(supported, text) != supported.end(), field,
                    fmt::format("is {}, but only {} is supported here", text, fmt::join(supported, " or ")));
  }
}

void ConfigFile::require_absent(const std::string& field, const std::string& feature) const {
  checks_.require(find(field) == nullptr, field,
                  fmt::format("asks for {}, which dt does not support. Use a model without it", feature));
}

std::string config_text(const std::vector<Field>& fields) {
  json object = json::object();
  for (const Field& field : fields) {
    object[field.name] = std::visit([](const auto* option) { return to_value(*option); }, field.value);
  }
  return object.dump(2) + "\n";
}

} // namespace dt::diffusion
