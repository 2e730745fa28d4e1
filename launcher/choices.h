#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dt::launcher {

/// A source is where a value comes from. An earlier one beats a later one.
enum class Source : std::uint8_t { Flags, Environment, DeepSpeedFile, AccelerateFile, Implied };

/// A value for one of dt's flags, or a trainer's.
struct Offer {
  Source source;
  std::string flag;
  std::string value;
  /// The source spells the key or flag so.
  std::string key;
  /// It says why dt cannot do this, and what it can. This matters only if no stronger offer beats this one.
  std::string objection;
};

/// Collects what flags, variables and files ask for, decides between them, and words what the user is told.
class Choices {
 public:
  /// `remedy` ends each refusal of something in the file.
  void name_file(Source source, std::string name, std::string remedy = "");

  /// Throws InputError if it contradicts an offer of the same source.
  void offer(Offer offer);
  /// Returns the strongest offer for a flag, if there is any.
  [[nodiscard]] std::optional<Offer> find(std::string_view flag) const;
  /// Returns the strongest offer for each flag.
  [[nodiscard]] std::vector<Offer> winners() const;
  /// Returns the value of `flag`, which must be a whole number from 1 up.
  [[nodiscard]] std::optional<int> count(std::string_view flag) const;

  void unneeded(Source source, const std::string& key, std::string_view reason);
  /// Throws an InputError: where `key` stands, and then `rest`.
  [[noreturn]] void refuse(Source source, std::string_view key, std::string_view rest) const;

  /// Returns a line for each file, of what it gives, and one for each source, of what is not needed.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  struct Unneeded {
    std::string reason;
    std::vector<std::string> keys;
  };
  struct Record {
    std::string file;
    std::string remedy;
    std::vector<Unneeded> unneeded;
  };

  [[nodiscard]] std::string describe_file(Source source) const;

  std::vector<Offer> offers_;
  std::map<Source, Record> records_;
};

/// Tells whether `flag` names one of the runtime's settings.
[[nodiscard]] bool is_setting(std::string_view flag);
[[nodiscard]] std::optional<double> as_number(std::string_view text);
/// Reads true, yes, on and 1, and their opposites, in any case.
[[nodiscard]] std::optional<bool> as_truth(std::string_view text);

} // namespace dt::launcher
