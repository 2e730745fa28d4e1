#include "examples/support/flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <boost/program_options/value_semantic.hpp>

#include <cmath>

#include "base/environment.h"
#include "dt/errors.h"

namespace dt::examples {
namespace {

namespace po = boost::program_options;

constexpr unsigned kHelpWidth = 120;

template <typename Number>
Number within(const std::string& name, Number value, Number least, Number most) {
  if (value < least || value > most) {
    Flags::refuse(name, fmt::format("must be at {} {}, not {}.", value < least ? "least" : "most",
                                    value < least ? least : most, value));
  }
  return value;
}

} // namespace

FlagGroup::FlagGroup(const std::string& title) : group_(title, kHelpWidth, kHelpWidth / 2) {}

FlagGroup& FlagGroup::toggle(const char* name, const char* help) {
  group_.add_options()(name, po::bool_switch(), help);
  return *this;
}

FlagGroup& FlagGroup::integer(const char* name, std::optional<std::int64_t> fallback, const char* help) {
  auto* value = po::value<std::int64_t>()->value_name("N");
  group_.add_options()(name, fallback ? value->default_value(*fallback) : value, help);
  return *this;
}

FlagGroup& FlagGroup::number(const char* name, std::optional<double> fallback, const char* help) {
  auto* value = po::value<double>()->value_name("X");
  group_.add_options()(name, fallback ? value->default_value(*fallback, fmt::format("{}", *fallback)) : value, help);
  return *this;
}

FlagGroup& FlagGroup::text(const char* name, const char* placeholder, const char* fallback, const char* help) {
  auto* value = po::value<std::string>()->value_name(placeholder);
  group_.add_options()(name, fallback != nullptr ? value->default_value(fallback) : value, help);
  return *this;
}

FlagGroup& FlagGroup::texts(const char* name, const char* placeholder, const char* help) {
  group_.add_options()(name, po::value<std::vector<std::string>>()->multitoken()->value_name(placeholder), help);
  return *this;
}

bool Flags::given(const std::string& name) const {
  return has(name) && !values_[name].defaulted();
}

bool Flags::has(const std::string& name) const {
  return !values_[name].empty();
}

std::int64_t Flags::integer(const std::string& name, std::int64_t least, std::int64_t most) const {
  return within(name, values_[name].as<std::int64_t>(), least, most);
}

double Flags::number(const std::string& name, double least, double most) const {
  const double value = values_[name].as<double>();
  if (!std::isfinite(value)) {
    refuse(name, fmt::format("must be a finite number, not {}.", value));
  }
  return within(name, value, least, most);
}

std::string Flags::text(const std::string& name) const {
  return has(name) ? values_[name].as<std::string>() : "";
}

std::filesystem::path Flags::path(const std::string& name) const {
  const std::string path = text(name);
  if (path.empty() && given(name)) {
    refuse(name, "is empty. If its value comes from a shell variable, check that the variable is set.");
  }
  return expand_home(path);
}

std::vector<std::string> Flags::texts(const std::string& name) const {
  return has(name) ? values_[name].as<std::vector<std::string>>() : std::vector<std::string>();
}

std::vector<std::pair<std::string, std::string>> Flags::settings() const {
  std::vector<std::pair<std::string, std::string>> all;
  for (const auto& [name, entry] : values_) {
    if (const auto* toggle = boost::any_cast<bool>(&entry.value())) {
      all.emplace_back(name, *toggle ? "true" : "false");
    } else if (const auto* whole = boost::any_cast<std::int64_t>(&entry.value())) {
      all.emplace_back(name, std::to_string(*whole));
    } else if (const auto* real = boost::any_cast<double>(&entry.value())) {
      all.emplace_back(name, fmt::format("{}", *real));
    } else if (const auto* word = boost::any_cast<std::string>(&entry.value())) {
      all.emplace_back(name, *word);
    } else if (const auto* words = boost::any_cast<std::vector<std::string>>(&entry.value())) {
      all.emplace_back(name, fmt::to_string(fmt::join(*words, " | ")));
    }
  }
  return all;
}

std::vector<std::pair<std::string, std::string>> Flags::effective_settings() const {
  auto effective = settings();
  std::erase_if(effective, [&](const auto& setting) {
    const auto* toggle = boost::any_cast<bool>(&values_[setting.first].value());
    return unneeded_.contains(setting.first) || (toggle != nullptr && !*toggle);
  });
  return effective;
}

void Flags::set_default(const std::string& name, const boost::any& value) {
  if (!given(name)) {
    values_.insert_or_assign(name, po::variable_value(value, /*xdefaulted=*/true));
  }
}

void Flags::rename(const std::string& name, const std::string& new_name) {
  if (given(new_name)) {
    refuse(name, fmt::format("is another name for --{}. Leave one out.", new_name));
  }
  values_.insert_or_assign(new_name, values_.extract(name).mapped());
}

void Flags::unneeded(const std::string& name, const std::string& reason) {
  unneeded_.insert(name);
  if (given(name)) {
    note(fmt::format("--{} has no effect: {}.", name, reason));
  }
}

void Flags::unneeded(std::initializer_list<const char*> names, const std::string& reason) {
  for (const char* name : names) {
    unneeded(name, reason);
  }
}

void Flags::refuse(const std::string& name, const std::string& rest) {
  throw InputError("--" + name + " " + rest);
}

} // namespace dt::examples
