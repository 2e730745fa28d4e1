#pragma once

#include <span>
#include <string>
#include <string_view>

namespace dt {

/// A field of Config as a person meets it: a flag of dt_launch, and a variable of the environment.
struct Setting {
  std::string_view name;
  /// A switch has no values.
  std::string_view values;
  std::string_view help;

  /// Returns the variable's name, such as DT_ZERO_STAGE for zero_stage.
  [[nodiscard]] std::string variable() const;
};

/// Lists every name that Config::set takes.
[[nodiscard]] std::span<const Setting> settings();

} // namespace dt
