#pragma once

#include <c10/util/StringUtil.h>
#include <nlohmann/json_fwd.hpp>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "examples/diffusion/models/config_source.h"

namespace dt::diffusion {

/// Ties a key of config.json to the option that holds it.
struct Field {
  std::string name;
  std::variant<bool*, std::int64_t*, std::optional<std::int64_t>*, double*, std::string*, std::vector<std::int64_t>*,
               std::vector<double>*, std::vector<std::string>*>
      value;
};

/// Rejects options with an InputError that names their source, a file or a struct, and the field.
class OptionChecks {
 public:
  explicit OptionChecks(std::string source) : source_(std::move(source)) {}

  /// `problem` continues a sentence that starts with the field's name.
  void require(bool condition, const std::string& field, const std::string& problem) const;
  /// Checks a width or a number of entries.
  void size(const std::string& field, std::int64_t value) const;
  /// Checks a number of layers.
  void depth(const std::string& field, std::int64_t value, std::int64_t least = 1) const;
  /// A ControlNet's field must have the value that its base model's has.
  template <typename Value>
  void same(const std::string& field, const Value& own, const Value& base) const {
    require(own == base, field,
            c10::str("is ", own, " in the one and ", base, " in the other. Use a ControlNet made for this model"));
  }

 private:
  std::string source_;
};

/// Both throw InputError, naming the file.
[[nodiscard]] nlohmann::json read_json_object(const std::filesystem::path& path);
[[nodiscard]] nlohmann::json read_json_object(const ConfigSource& source, const std::string& name);

/// Reads a JSON object in a model's folder. A field that is null counts as absent.
class ConfigFile {
 public:
  /// Reads the file `name` of the source's folder, or the text that stands for it. Throws InputError if that is missing
  /// or malformed, or describes a quantised model.
  ConfigFile(const ConfigSource& source, const std::string& name);

  [[nodiscard]] const OptionChecks& checks() const { return checks_; }

  /// Sets the options whose fields are present, and leaves the rest.
  void read(const std::vector<Field>& fields) const;
  [[nodiscard]] bool holds_list(const std::string& field) const;

  /// Rejects a field that is present with another value than these. One that holds a list is checked entry by entry.
  void require_one_of(const std::string& field, const std::vector<std::string>& supported) const;
  /// Rejects a field that is present, since it asks for `feature`.
  void require_absent(const std::string& field, const std::string& feature) const;

 private:
  /// Gives null if the field is absent.
  [[nodiscard]] const nlohmann::json* find(const std::string& field) const;

  OptionChecks checks_;
  std::shared_ptr<const nlohmann::json> json_;
};

/// Gives the text of a config.json.
[[nodiscard]] std::string config_text(const std::vector<Field>& fields);

} // namespace dt::diffusion
