#include "launcher/reader.h"

#include <algorithm>
#include <set>
#include <sstream>

#include "base/spelling.h"
#include "base/text.h"

namespace dt::launcher {
namespace {

bool matches(std::string_view pattern, std::string_view key) {
  if (!pattern.ends_with('*')) {
    return pattern == key;
  }
  pattern.remove_suffix(1);
  return key.starts_with(pattern) || std::string(key) + "." == pattern;
}

std::string last_part(const std::string& key) {
  return key.substr(key.rfind('.') + 1);
}

/// The result includes the final dot, and is empty at the top level.
std::string block_of(const std::string& key) {
  return key.substr(0, key.rfind('.') + 1);
}

/// Returns "a", "a.b" and "a.b.c" for the key "a.b.c".
std::vector<std::string> steps_to(const std::string& key) {
  std::vector<std::string> steps;
  for (std::size_t dot = key.find('.'); dot != std::string::npos; dot = key.find('.', dot + 1)) {
    steps.push_back(key.substr(0, dot));
  }
  steps.push_back(key);
  return steps;
}

std::string suggest_key(const std::string& key, const std::set<std::string>& known) {
  std::vector<std::string> siblings;
  std::string elsewhere;
  for (const std::string& candidate : known) {
    if (candidate.ends_with('*')) {
      continue;
    }
    if (block_of(candidate) == block_of(key)) {
      siblings.push_back(last_part(candidate));
    } else if (last_part(candidate) == last_part(key) && elsewhere.empty()) {
      elsewhere = candidate;
    }
  }
  const auto guess = nearest(last_part(key), siblings);
  if (elsewhere.empty() && !guess) {
    return "Remove it, if the run does not depend on it.";
  }
  return "Did you mean " + (elsewhere.empty() ? block_of(key) + *guess : elsewhere) + "?";
}

} // namespace

std::vector<std::string> keys_of(const Rule& rule) {
  std::vector<std::string> keys;
  std::istringstream words{std::string(rule.keys)};
  for (std::string word; words >> word;) {
    keys.push_back(std::string(rule.block) + word);
  }
  return keys;
}

bool is_among(std::string_view word, std::string_view spaced_words) {
  return std::ranges::count(keys_of({.keys = spaced_words}), word) > 0;
}

Reader::Reader(Source source, Entries entries, Choices& choices)
    : source_(source), entries_(std::move(entries)), choices_(choices) {
  for (Entry& entry : entries_) {
    entry.value = std::string(trimmed(entry.value));
  }
}

void Reader::apply(std::span<const Rule> rules) {
  std::vector<std::pair<std::string, const Rule*>> patterns;
  for (const Rule& rule : rules) {
    for (const std::string& key : keys_of(rule)) {
      patterns.emplace_back(key, &rule);
    }
  }
  for (const Entry& entry : entries_) {
    const auto found = std::ranges::find_if(patterns, [&](const auto& pair) { return matches(pair.first, entry.key); });
    if (found == patterns.end()) {
      check_unmatched(entry, rules);
    } else if (!text(entry.key).empty()) {
      apply(*found->second, found->first, entry);
    }
  }
}

void Reader::apply(const Rule& rule, const std::string& pattern, const Entry& entry) {
  using enum Rule::Kind;
  const bool whole_block = pattern.ends_with(".*");
  const std::string name = whole_block ? pattern.substr(0, pattern.size() - 2) : entry.key;
  const bool off = name != entry.key ? is_turned_off(name) : as_truth(entry.value) == false;
  if (rule.kind == Sets) {
    offer(entry.key, rule.text, entry.value);
  } else if (rule.kind == Unneeded || (rule.kind == UnneededIfOn && !off)) {
    choices_.unneeded(source_, name, rule.text);
  } else if (rule.kind == Refused && !off) {
    refuse(name, "is not supported: " + std::string(rule.text) + ".");
  }
}

/// Lets an empty block pass.
void Reader::check_unmatched(const Entry& entry, std::span<const Rule> rules) const {
  std::set<std::string> known;
  for (const Rule& rule : rules) {
    for (const std::string& key : keys_of(rule)) {
      std::ranges::move(steps_to(key), std::inserter(known, known.end()));
    }
  }
  for (const std::string& step : steps_to(entry.key)) {
    if (!known.contains(step)) {
      refuse('"' + step + '"', "is not a key that dt knows. " + suggest_key(step, known));
    }
  }
  if (!entry.value.empty()) {
    refuse_value(entry.key, "a block of settings");
  }
}

/// A block counts as on unless it has switches, and all are off.
bool Reader::is_turned_off(const std::string& block) const {
  if (const auto own = truth(block + ".enabled")) {
    return !*own;
  }
  bool has_switch = false;
  for (const Entry& entry : entries_) {
    if (entry.key.starts_with(block + ".") && entry.key.ends_with(".enabled")) {
      if (truth(entry.key).value_or(false)) {
        return false;
      }
      has_switch = true;
    }
  }
  return has_switch;
}

std::string Reader::text(std::string_view key) const {
  return is_auto(key) ? "" : value_of(entries_, key);
}

std::optional<bool> Reader::truth(std::string_view key) const {
  if (!text(key).empty() && !as_truth(text(key))) {
    refuse_value(key, "true or false");
  }
  return as_truth(text(key));
}

std::optional<double> Reader::number(std::string_view key) const {
  if (!text(key).empty() && !as_number(text(key))) {
    refuse_value(key, "a number");
  }
  return as_number(text(key));
}

bool Reader::is_auto(std::string_view key) const {
  return lower_case(value_of(entries_, key)) == "auto";
}

bool Reader::has_block(std::string_view block) const {
  const std::string prefix = std::string(block) + ".";
  return std::ranges::any_of(entries_, [&](const Entry& entry) { return entry.key.starts_with(prefix); });
}

void Reader::offer(std::string_view key, std::string_view flag, std::string value, std::string objection) {
  choices_.offer({source_, std::string(flag), std::move(value), std::string(key), std::move(objection)});
}

void Reader::unneeded(const std::string& key, std::string_view reason) {
  if (!text(key).empty()) {
    choices_.unneeded(source_, key, reason);
  }
}

void Reader::refuse(std::string_view key, std::string_view rest) const {
  choices_.refuse(source_, key, rest);
}

void Reader::refuse_value(std::string_view key, std::string_view expected) const {
  refuse(key, "cannot be \"" + value_of(entries_, key) + "\": give " + std::string(expected) + ".");
}

} // namespace dt::launcher
