#pragma once

#include <span>

#include "launcher/choices.h"
#include "launcher/config_file.h"

namespace dt::launcher {

/// A rule says what dt does with some keys of another tool.
struct Rule {
  enum class Kind : std::uint8_t {
    /// The value is that of the flag in `text`.
    Sets,
    /// A function of the launcher reads the key by itself.
    Read,
    /// `text` says why it is not needed.
    Unneeded,
    /// `text` says why it is not needed, unless its value turns it off, which is what dt does anyway.
    UnneededIfOn,
    /// The key is refused unless it is turned off. `text` gives the nearest alternative.
    Refused,
  };

  Kind kind;
  /// This is put before each of `keys`.
  std::string_view block;
  /// Spaces part the keys. "a_*" stands for every key that starts so, and "a.*" for the block a.
  std::string_view keys;
  std::string_view text;
};

/// Lists every key of `rule`, with its block.
[[nodiscard]] std::vector<std::string> keys_of(const Rule& rule);
[[nodiscard]] bool is_among(std::string_view word, std::string_view spaced_words);

/// Turns the entries of one source into offers.
class Reader {
 public:
  Reader(Source source, Entries entries, Choices& choices);

  /// Does what `rules` say with each entry, and refuses a key that none has.
  void apply(std::span<const Rule> rules);

  /// Returns an empty string if the key is missing, null or "auto".
  [[nodiscard]] std::string text(std::string_view key) const;
  /// These two refuse a value of another type.
  [[nodiscard]] std::optional<bool> truth(std::string_view key) const;
  [[nodiscard]] std::optional<double> number(std::string_view key) const;
  [[nodiscard]] bool is_auto(std::string_view key) const;
  [[nodiscard]] bool has_block(std::string_view block) const;

  void offer(std::string_view key, std::string_view flag, std::string value, std::string objection = "");
  /// Does nothing if `text(key)` is empty.
  void unneeded(const std::string& key, std::string_view reason);
  [[noreturn]] void refuse(std::string_view key, std::string_view rest) const;
  [[noreturn]] void refuse_value(std::string_view key, std::string_view expected) const;

 private:
  void apply(const Rule& rule, const std::string& pattern, const Entry& entry);
  void check_unmatched(const Entry& entry, std::span<const Rule> rules) const;
  [[nodiscard]] bool is_turned_off(const std::string& block) const;

  Source source_;
  Entries entries_;
  Choices& choices_;
};

} // namespace dt::launcher
