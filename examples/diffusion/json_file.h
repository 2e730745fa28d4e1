#pragma once

#include <nlohmann/json.hpp>

#include <filesystem>
#include <string>
#include <utility>

#include "dt/errors.h"
#include "examples/support/files.h"

namespace dt::examples {

/// A file of settings in a pipeline's folder.
class JsonFile {
 public:
  /// `text`, unless it is empty, stands for the file.
  explicit JsonFile(std::filesystem::path path, const std::string& text = {})
      : path_(std::move(path)),
        json_(nlohmann::json::parse(text.empty() ? read_file(path_) : text, nullptr, /*allow_exceptions=*/false)) {
    if (!json_.is_object()) {
      refuse("it is not a JSON object. Copy or download it again.");
    }
  }

  /// `fallback` stands for a field that is missing or null.
  template <typename Value>
  [[nodiscard]] Value get(const std::string& name, const Value& fallback) const {
    const auto field = json_.find(name);
    try {
      return field == json_.end() || field->is_null() ? fallback : field->get<Value>();
    } catch (const nlohmann::json::type_error&) {
      refuse('"' + name + "\" must be a " + nlohmann::json(fallback).type_name() + ", not " + field->dump() + ".");
    }
  }

  [[noreturn]] void refuse(const std::string& cause) const { throw InputError(path_.string() + ": " + cause); }

 private:
  std::filesystem::path path_;
  nlohmann::json json_;
};

} // namespace dt::examples
