#include <unicode/normalizer2.h>
#include <unicode/regex.h>
#include <unicode/uchar.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <sstream>

#include "base/files.h"
#include "base/text_encoding.h"
#include "dt/errors.h"
#include "examples/diffusion/tokenizers/byte_pairs.h"
#include "examples/diffusion/tokenizers/files.h"
#include "examples/diffusion/tokenizers/pipeline.h"
#include "examples/diffusion/tokenizers/text.h"

namespace dt::diffusion {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using text::Ids;
using text::Vocabulary;

constexpr const char* kClass = "CLIPTokenizer";
constexpr const char* kStart = "<|startoftext|>";
constexpr const char* kEnd = "<|endoftext|>";
constexpr const char* kEndOfWord = "</w>";
constexpr std::size_t kByteValues = 256;
constexpr std::int64_t kLargestMerges = 1 << 30;

/// A word is a contraction, a run of letters, one digit, or a run of other signs. The first branch is for the start
/// and end markers that only lower-casing brought about: they are three words, which the signs after them do not join.
constexpr const char16_t* kWordPattern =
    uR"((<\|)(startoftext|endoftext)(\|>)|'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\p{White_Space}\p{L}\p{N}]+)";

/// The vocabulary spells a printable byte as its Latin-1 character, the rest as those from U+0100 on.
std::array<std::string, kByteValues> byte_spellings() {
  std::array<std::string, kByteValues> spellings;
  char32_t spare = kByteValues;
  for (char32_t byte = 0; byte < kByteValues; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    text::append(spellings[byte], printable ? byte : spare++);
  }
  return spellings;
}

/// A vocabulary and its merges.
struct Table {
  Vocabulary vocabulary;
  text::BytePairs pairs;

  void read_vocabulary(const json& ids, const fs::path& file) {
    for (const auto& [token, id] : ids.get_ref<const json::object_t&>()) {
      if (!id.is_number_unsigned() || id > INT32_MAX) {
        text::reject(file, "gives \"" + token + "\" the id " + id.dump());
      }
      vocabulary[token] = id.get<std::int64_t>();
    }
  }

  /// `line` is two tokens with a space between them.
  void add_merge(const std::string& line, const fs::path& file) {
    const std::size_t space = line.find(' ');
    const std::string left = line.substr(0, space);
    const std::string right = space == std::string::npos ? "" : line.substr(space + 1);
    if (!vocabulary.contains(left) || !vocabulary.contains(right) || !vocabulary.contains(left + right)) {
      text::reject(file, "holds the merge \"" + line + "\", whose tokens are not all in the vocabulary");
    }
    pairs.add(vocabulary.at(left), vocabulary.at(right), vocabulary.at(left + right));
  }
};

Table read_table(const fs::path& folder) {
  Table table;
  if (const fs::path file = folder / "tokenizer.json"; is_file(file)) {
    text::read_json(file, [&](const json& tokenizer) {
      const json& model = tokenizer.at("model");
      if (model.value("type", "BPE") != "BPE") {
        text::reject(file, "is not a CLIP tokenizer: its model is not BPE");
      }
      table.read_vocabulary(model.at("vocab"), file);
      for (const json& merge : model.at("merges")) {
        table.add_merge(merge.is_string() ? merge.get<std::string>()
                                          : merge.at(0).get<std::string>() + " " + merge.at(1).get<std::string>(),
                        file);
      }
    });
    return table;
  }
  if (!is_file(folder / "vocab.json")) {
    text::reject(folder, "has neither tokenizer.json nor vocab.json");
  }
  text::read_json(folder / "vocab.json", [&](const json& ids) { table.read_vocabulary(ids, folder / "vocab.json"); });
  std::istringstream lines(read_text(folder / "merges.txt", kLargestMerges, kUtf8));
  for (std::string line; std::getline(lines, line);) {
    line.erase(line.find_last_not_of(' ') + 1);
    if (!line.empty() && !line.starts_with("#version")) {
      table.add_merge(line, folder / "merges.txt");
    }
  }
  return table;
}

class ClipSegmenter final : public text::Segmenter {
 public:
  /// `unknown` stands for a byte that the vocabulary lacks.
  ClipSegmenter(Table table, std::int64_t unknown) : table_(std::move(table)) {
    const auto id_of = [&](const std::string& token) {
      return table_.vocabulary.contains(token) ? table_.vocabulary.at(token) : unknown;
    };
    for (const std::string& spelling : byte_spellings()) {
      inner_bytes_.push_back(id_of(spelling));
      last_bytes_.push_back(id_of(spelling + kEndOfWord));
    }
    UErrorCode status = U_ZERO_ERROR;
    words_.reset(icu::RegexPattern::compile(kWordPattern, 0, status));
    text::check_icu(status);
  }

  [[nodiscard]] const Vocabulary& vocabulary() const override { return table_.vocabulary; }

  [[nodiscard]] std::string normalize(std::string_view input) const override {
    UErrorCode status = U_ZERO_ERROR;
    const icu::Normalizer2* nfc = icu::Normalizer2::getNFCInstance(status);
    text::check_icu(status);
    std::string composed;
    nfc->normalize(icu::UnicodeString::fromUTF8(input), status).toUTF8String(composed);
    text::check_icu(status);
    // Each character is lowered by itself, as in transformers: a capital sigma never becomes the final form.
    std::string result;
    for (std::string_view rest = composed; !rest.empty();) {
      const char32_t character = text::take_character(rest);
      if (text::is_space(character)) {
        result.append(result.ends_with(' ') ? "" : " ");
      } else if (character == U'\u0130') { // This is the only capital whose lower case is two characters.
        result.append("i\u0307");
      } else {
        text::append(result, u_tolower(static_cast<UChar32>(character)));
      }
    }
    return result;
  }

  void segment(std::string_view input, Ids& ids) const override {
    const icu::UnicodeString wide = icu::UnicodeString::fromUTF8(input);
    UErrorCode status = U_ZERO_ERROR;
    const std::unique_ptr<icu::RegexMatcher> matcher(words_->matcher(wide, status));
    text::check_icu(status);
    while (matcher->find(status) != 0) {
      if (matcher->start(1, status) < 0) {
        add_word(matcher->group(status), ids);
        continue;
      }
      for (int group = 1; group <= matcher->groupCount(); ++group) {
        add_word(matcher->group(group, status), ids);
      }
    }
    text::check_icu(status);
  }

 private:
  void add_word(const icu::UnicodeString& word, Ids& ids) const {
    std::string bytes;
    word.toUTF8String(bytes);
    Ids symbols;
    for (std::size_t i = 0; i < bytes.size(); ++i) {
      symbols.push_back((i + 1 == bytes.size() ? last_bytes_ : inner_bytes_)[static_cast<unsigned char>(bytes[i])]);
    }
    std::ranges::copy(table_.pairs.merge(std::move(symbols)), std::back_inserter(ids));
  }

  Table table_;
  // A byte has one id within a word, and another at its end.
  Ids inner_bytes_;
  Ids last_bytes_;
  std::unique_ptr<const icu::RegexPattern> words_;
};

/// Lets `edit` change a JSON file, if it is there.
void edit_json(const fs::path& file, const std::function<void(json&)>& edit) {
  if (is_file(file)) {
    text::read_json(file, [&](const json& original) {
      json contents = original;
      edit(contents);
      write_file(file, contents.dump(2) + "\n");
    });
  }
}

/// Which of these files transformers reads depends on its version, and on which of them there are.
void record_tokens(const fs::path& folder, const std::vector<std::string>& added, std::int64_t first_id) {
  const auto for_each = [&](const std::function<void(std::int64_t, json)>& record) {
    for (std::int64_t i = 0; i < std::ssize(added); ++i) {
      record(first_id + i, {{"content", added[i]},
                            {"lstrip", false},
                            {"normalized", true},
                            {"rstrip", false},
                            {"single_word", false},
                            {"special", false}});
    }
  };
  edit_json(folder / "tokenizer_config.json", [&](json& config) {
    if (config.contains("added_tokens_decoder")) {
      for_each(
          [&](std::int64_t id, json token) { config["added_tokens_decoder"][std::to_string(id)] = std::move(token); });
    }
  });
  edit_json(folder / "tokenizer.json", [&](json& tokenizer) {
    for_each([&](std::int64_t id, json token) {
      token["id"] = id;
      tokenizer["added_tokens"].push_back(std::move(token));
    });
  });
  if (!is_file(folder / "added_tokens.json")) {
    write_file(folder / "added_tokens.json", "{}");
  }
  edit_json(folder / "added_tokens.json", [&](json& ids) {
    for_each([&](std::int64_t id, json token) { ids[token["content"].get<std::string>()] = id; });
  });
}

} // namespace

std::unique_ptr<Tokenizer> open_clip_tokenizer(const fs::path& folder, const std::vector<std::string>& added) {
  text::Settings settings = text::read_settings(
      folder, kClass, {{"bos_token", {kStart}}, {"eos_token", {kEnd}}, {"unk_token", {kEnd}}, {"pad_token", {kEnd}}});
  Table table = read_table(folder);
  const std::string& unknown = settings.special.at("unk_token").content;
  if (!table.vocabulary.contains(unknown)) {
    text::reject(folder, "has a vocabulary without its \"unk_token\", " + unknown);
  }
  const std::int64_t unknown_id = table.vocabulary.at(unknown);
  auto segmenter = std::make_unique<ClipSegmenter>(std::move(table), unknown_id);
  for (const std::string& token : added) {
    text::require_utf8(token);
    const std::string sought = segmenter->normalize(token);
    if (sought.empty() || sought.starts_with(' ') || sought.ends_with(' ')) {
      throw InputError("the new token \"" + token +
                       "\" is empty, or has white space at an end. Choose one like <my-toy>.");
    }
    const auto same = [&](const text::AddedToken& other) { return segmenter->normalize(other.content) == sought; };
    if (segmenter->vocabulary().contains(token) || std::ranges::any_of(settings.added, same)) {
      throw InputError("the new token \"" + token + "\" is a token of " + folder.string() +
                       " already, or is given twice. Choose another, like <my-toy>.");
    }
    settings.added.push_back({.content = token, .normalized = true});
  }
  return text::make_tokenizer(std::move(segmenter), settings, /*with_start_token=*/true);
}

void save_clip_tokenizer(const fs::path& folder, const std::vector<std::string>& added, const fs::path& to) {
  const std::int64_t size = open_clip_tokenizer(folder, added)->vocab_size();
  for (const char* name : {"added_tokens.json", "merges.txt", "special_tokens_map.json", "tokenizer.json",
                           "tokenizer_config.json", "vocab.json"}) {
    if (is_file(folder / name)) {
      write_file(to / name, text::read_file(folder / name));
    } else {
      fs::remove(to / name); // An earlier save's would be read with the new ones.
    }
  }
  if (!added.empty()) {
    record_tokens(to, added, size - std::ssize(added));
  }
}

} // namespace dt::diffusion
