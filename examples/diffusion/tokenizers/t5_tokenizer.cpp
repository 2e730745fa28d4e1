#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>
#include <set>

#include "base/files.h"
#include "examples/diffusion/tokenizers/character_map.h"
#include "examples/diffusion/tokenizers/files.h"
#include "examples/diffusion/tokenizers/pipeline.h"
#include "examples/diffusion/tokenizers/text.h"
#include "examples/diffusion/tokenizers/unigram_model.h"

namespace dt::diffusion {
namespace {

namespace fs = std::filesystem;
using dt::is_file;
using dt::write_file;
using nlohmann::json;
using text::Ids;

constexpr const char* kClass = "T5Tokenizer";
constexpr const char* kPad = "<pad>";
constexpr const char* kEnd = "</s>";
constexpr const char* kUnknown = "<unk>";
constexpr std::int64_t kUnknownId = 2;
/// Starts each word.
constexpr char32_t kWordMark = U'\u2581';
constexpr const char* kWordMarkText = "\u2581";

/// Splits each word into the pieces whose scores add up to the most.
class T5Segmenter final : public text::Segmenter {
 public:
  T5Segmenter(const text::UnigramModel& model, const fs::path& file) : map_(model.normalization, file) {
    if (std::ssize(model.pieces) <= kUnknownId) {
      text::reject(file, "has no vocabulary");
    }
    for (const text::UnigramModel::Piece& piece : model.pieces) {
      vocabulary_[piece.text] = std::ssize(scores_);
      scores_.push_back(piece.score);
      longest_piece_ = std::max(longest_piece_, piece.text.size());
    }
    constexpr double kUnknownPenalty = 10;
    unknown_score_ = std::ranges::min(scores_) - kUnknownPenalty;
  }

  [[nodiscard]] const text::Vocabulary& vocabulary() const override { return vocabulary_; }

  [[nodiscard]] std::string normalize(std::string_view input) const override { return map_.apply(input); }

  void segment(std::string_view input, Ids& ids) const override {
    std::string word;
    while (!input.empty()) {
      const char32_t character = text::take_character(input);
      const bool is_space = text::is_space(character);
      if (is_space || character == kWordMark) {
        add_word(word, ids);
        word.clear();
      }
      if (!is_space && word.empty()) {
        word = kWordMarkText;
      }
      if (!is_space && character != kWordMark) {
        text::append(word, character);
      }
    }
    add_word(word, ids);
  }

 private:
  /// The best split of a word's first characters, by its last piece.
  struct Split {
    double score = -std::numeric_limits<double>::infinity();
    std::size_t start = 0;
    std::int64_t id = kUnknownId;
  };

  void add_word(std::string_view word, Ids& ids) const {
    const std::vector<std::string_view> characters = text::characters(word);
    std::vector<Split> best = {{.score = 0}};
    best.resize(characters.size() + 1);
    for (std::size_t start = 0; start < characters.size(); ++start) {
      const auto offer = [&](std::size_t end, std::int64_t id, double score) {
        if (const double total = best[start].score + score; total > best[end].score) {
          best[end] = {total, start, id};
        }
      };
      std::string piece;
      for (std::size_t end = start + 1; end <= characters.size() && piece.size() < longest_piece_; ++end) {
        piece += characters[end - 1];
        if (const auto found = vocabulary_.find(piece); found != vocabulary_.end()) {
          offer(end, found->second, scores_[found->second]);
        } else if (end == start + 1) {
          offer(end, kUnknownId, unknown_score_);
        }
      }
    }
    Ids backwards;
    for (std::size_t end = characters.size(); end > 0; end = best[end].start) {
      // A run of unknown characters is one token.
      if (best[end].id != kUnknownId || backwards.empty() || backwards.back() != kUnknownId) {
        backwards.push_back(best[end].id);
      }
    }
    ids.insert(ids.end(), backwards.rbegin(), backwards.rend());
  }

  text::CharacterMap map_;
  text::Vocabulary vocabulary_;
  std::vector<double> scores_;
  std::size_t longest_piece_ = 0; // In bytes.
  double unknown_score_ = 0;
};

std::string sentinel(int number) {
  return "<extra_id_" + std::to_string(number) + ">";
}

} // namespace

std::unique_ptr<Tokenizer> open_t5_tokenizer(const fs::path& folder) {
  text::Settings settings =
      text::read_settings(folder, kClass, {{"eos_token", {kEnd}}, {"unk_token", {kUnknown}}, {"pad_token", {kPad}}});
  const bool is_json = is_file(folder / "tokenizer.json");
  const fs::path file = folder / (is_json ? "tokenizer.json" : "spiece.model");
  if (!is_file(file)) {
    text::reject(folder, "has neither tokenizer.json nor spiece.model");
  }
  text::UnigramModel model = is_json ? text::read_unigram_json(file) : text::read_sentencepiece(file);
  for (const text::UnigramModel::Piece& piece : model.pieces) {
    if (piece.is_control) {
      settings.added.push_back({piece.text});
    }
  }
  for (int i = 0; i < settings.extra_ids; ++i) {
    settings.added.push_back({sentinel(i)});
    if (!is_json) { // They follow the file's pieces, counting down.
      model.pieces.push_back({.text = sentinel(settings.extra_ids - 1 - i)});
    }
  }
  return text::make_tokenizer(std::make_unique<T5Segmenter>(model, file), settings, /*with_start_token=*/false);
}

void write_t5_tokenizer(const fs::path& folder, const std::vector<std::string>& words, std::int64_t model_max_length) {
  json vocabulary = json::array();
  json added = json::array();
  for (const char* token : {kPad, kEnd, kUnknown}) {
    added.push_back({{"id", vocabulary.size()},
                     {"content", token},
                     {"special", true},
                     {"normalized", false},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
    vocabulary.push_back({token, 0.0});
  }
  // Other words are spelled out. All pieces score alike, so the split with the fewest wins.
  std::set<std::string> pieces = {kWordMarkText};
  for (char sign = '!'; sign <= '~'; ++sign) {
    pieces.emplace(1, sign);
  }
  for (const std::string& word : words) {
    pieces.insert(kWordMarkText + word);
  }
  for (const std::string& piece : pieces) {
    vocabulary.push_back({piece, -1.0});
  }
  json tokenizer = json::parse(R"({
    "version": "1.0",
    "normalizer": null,
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
      {"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always"}]},
    "post_processor": {
      "type": "TemplateProcessing",
      "single": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}],
      "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}},
               {"Sequence": {"id": "B", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}],
      "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}}},
    "decoder": {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always"}
  })");
  tokenizer["added_tokens"] = added;
  tokenizer["model"] = {{"type", "Unigram"}, {"unk_id", kUnknownId}, {"vocab", vocabulary}};
  const json config = {{"tokenizer_class", kClass},
                       {"model_max_length", model_max_length},
                       {"extra_ids", 0},
                       {"eos_token", kEnd},
                       {"unk_token", kUnknown},
                       {"pad_token", kPad}};
  write_file(folder / "tokenizer.json", tokenizer.dump() + "\n");
  write_file(folder / "tokenizer_config.json", config.dump(2) + "\n");
}

} // namespace dt::diffusion
