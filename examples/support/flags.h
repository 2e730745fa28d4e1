#pragma once

#include <boost/program_options/options_description.hpp>
#include <boost/program_options/variables_map.hpp>

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace dt::examples {

/// Declares one titled group of flags. Names have no dashes in front.
class FlagGroup {
 public:
  explicit FlagGroup(const std::string& title);

  FlagGroup& toggle(const char* name, const char* help);
  FlagGroup& integer(const char* name, std::optional<std::int64_t> fallback, const char* help);
  FlagGroup& number(const char* name, std::optional<double> fallback, const char* help);
  /// `fallback` may be null. `placeholder` stands for the value in --help.
  FlagGroup& text(const char* name, const char* placeholder, const char* fallback, const char* help);
  FlagGroup& texts(const char* name, const char* placeholder, const char* help);

  void add_to(boost::program_options::options_description& all) const { all.add(group_); }

 private:
  boost::program_options::options_description group_;
};

/// Reads what FlagGroup declared, and collects the notes to show the user. A value out of range is an InputError.
class Flags {
 public:
  explicit Flags(boost::program_options::variables_map values) : values_(std::move(values)) {}

  /// Says whether the user gave it. This is a toggle's value.
  [[nodiscard]] bool given(const std::string& name) const;
  /// Says whether it has a value, given or by default.
  [[nodiscard]] bool has(const std::string& name) const;

  [[nodiscard]] std::int64_t integer(const std::string& name, std::int64_t least,
                                     std::int64_t most = std::numeric_limits<std::int32_t>::max()) const;
  [[nodiscard]] double number(const std::string& name, double least = std::numeric_limits<double>::lowest(),
                              double most = std::numeric_limits<double>::max()) const;
  /// These two give nothing for a flag that has no value.
  [[nodiscard]] std::optional<std::int64_t> integer_if_set(const std::string& name, std::int64_t least) const {
    return has(name) ? std::optional(integer(name, least)) : std::nullopt;
  }
  [[nodiscard]] std::optional<double> number_if_set(const std::string& name,
                                                    double least = std::numeric_limits<double>::lowest()) const {
    return has(name) ? std::optional(number(name, least)) : std::nullopt;
  }
  /// Gives nothing if the flag has no value, as do `path` and `texts`.
  [[nodiscard]] std::string text(const std::string& name) const;
  /// Expands a leading `~/`, which a shell leaves alone in `--flag=~/x`. A path given as "" is an error.
  [[nodiscard]] std::filesystem::path path(const std::string& name) const;
  [[nodiscard]] std::vector<std::string> texts(const std::string& name) const;

  template <typename Value>
  [[nodiscard]] Value choice(const std::string& name, const std::map<std::string, Value>& choices) const {
    std::string names;
    for (const auto& [word, value] : choices) {
      if (word == text(name)) {
        return value;
      }
      names += (names.empty() ? "" : ", ") + word;
    }
    refuse(name, "cannot be \"" + text(name) + "\". Choose one of " + names + ".");
  }

  /// Gives every flag that has a value, with that value as text.
  [[nodiscard]] std::vector<std::pair<std::string, std::string>> settings() const;
  /// Gives those, less the toggles that are off and the flags that unneeded() has been told of.
  [[nodiscard]] std::vector<std::pair<std::string, std::string>> effective_settings() const;

  /// Replaces the default. `value` has the flag's own type, or is empty.
  void set_default(const std::string& name, const boost::any& value);

  /// Moves the value of a flag that was given to another of the same type. Giving both is an error.
  void rename(const std::string& name, const std::string& new_name);

  /// If the flag was given, notes that it has no effect, and why.
  void unneeded(const std::string& name, const std::string& reason);
  void unneeded(std::initializer_list<const char*> names, const std::string& reason);
  void note(std::string line) { notes_.push_back(std::move(line)); }
  [[nodiscard]] const std::vector<std::string>& notes() const { return notes_; }

  /// Throws an InputError that reads "--name rest".
  [[noreturn]] static void refuse(const std::string& name, const std::string& rest);

 private:
  boost::program_options::variables_map values_;
  std::vector<std::string> notes_;
  std::set<std::string> unneeded_;
};

} // namespace dt::examples
