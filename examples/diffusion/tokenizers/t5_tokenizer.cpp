#include <nlohmann/json.hpp>

#include <algorithm>
#include <limits>

#include "base/files.h"
#include "examples/diffusion/tokenizers/character_map.h"
#include "examples/diffusion/tokenizers/files.h"
#include "examples/diffusion/tokenizers/pipeline.h"
#include "examples/diffusion/tokenizers/text.h"

namespace dt::diffusion {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using text::Ids;

constexpr const char* kClass = "T5Tokenizer";
constexpr const char* kPad = "<pad>";
constexpr const char* kEnd = "</s>";
constexpr const char* kUnknown = "<unk>";
constexpr std::int64_t kUnknownId = 2;
/// This character starts each word.
constexpr char32_t kWordMark = U'\u2581';
constexpr const char* kWordMarkText = "\u2581";

/// What a T5 tokenizer's vocabulary file holds.
struct UnigramModel {
  /// Each piece has its text and its log probability, and its place is its id.
  std::vector<std::pair<std::string, double>> pieces;
  std::unique_ptr<const text::CharacterMap> map;
};

/// Splits each word into the pieces whose scores add up to the most.
///
/// SentencePiece's own search adds in single precision, and so breaks ties otherwise than transformers does: with T5's
/// vocabulary it splits "-------" into "-", "---", "---", and transformers into "---", "---", "-".
class T5Segmenter final : public text::Segmenter {
 public:
  T5Segmenter(UnigramModel model, const fs::path& file) : map_(std::move(model.map)) {
    if (std::ssize(model.pieces) <= kUnknownId) {
      text::reject(file, "has no vocabulary");
    }
    for (const auto& [piece, score] : model.pieces) {
      vocabulary_[piece] = std::ssize(scores_);
      scores_.push_back(score);
      longest_piece_ = std::max(longest_piece_, piece.size());
    }
    constexpr double kUnknownPenalty = 10;
    unknown_score_ = std::ranges::min(scores_) - kUnknownPenalty;
  }

  [[nodiscard]] const text::Vocabulary& vocabulary() const override { return vocabulary_; }

  [[nodiscard]] std::string normalize(std::string_view input) const override { return map_->apply(input); }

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

  std::unique_ptr<const text::CharacterMap> map_;
  text::Vocabulary vocabulary_;
  std::vector<double> scores_;
  std::size_t longest_piece_ = 0; // It is counted in bytes.
  double unknown_score_ = 0;
};

std::string sentinel(int number) {
  return "<extra_id_" + std::to_string(number) + ">";
}

constexpr const char* kNotUnigram = "is not a T5 tokenizer: its model is not Unigram";

/// Adds the model's control pieces, such as the end of the text, to `settings`.
UnigramModel read_sentencepiece(const fs::path& file, text::Settings& settings) {
  UnigramModel model{.map = std::make_unique<text::CharacterMap>(text::read_file(file), file)};
  const sentencepiece::SentencePieceProcessor& source = model.map->model();
  if (std::vector<std::vector<int>> splits; !source.NBestEncode("a", 1, &splits).ok()) { // Only Unigram ranks splits.
    text::reject(file, kNotUnigram);
  }
  for (int id = 0; id < source.GetPieceSize(); ++id) {
    model.pieces.emplace_back(source.IdToPiece(id), source.GetScore(id));
    if (source.IsControl(id)) {
      settings.added.push_back({source.IdToPiece(id)});
    }
  }
  for (int number = settings.extra_ids - 1; number >= 0; --number) { // The sentinels follow, counting down.
    model.pieces.emplace_back(sentinel(number), 0);
  }
  return model;
}

std::string decode_base64(std::string_view digits, const fs::path& file) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  std::size_t bits = 0;
  unsigned count = 0;
  for (const char digit : digits.substr(0, digits.find('='))) {
    const std::size_t value = kDigits.find(digit);
    if (value == std::string_view::npos) {
      text::reject(file, "has a damaged normalisation table");
    }
    bits = bits << 6U | value;
    count += 6;
    if (count >= 8) {
      count -= 8;
      bytes.push_back(static_cast<char>(bits >> count));
    }
  }
  return bytes;
}

UnigramModel read_unigram_json(const fs::path& file) {
  UnigramModel model;
  std::string table;
  text::read_json(file, [&](const json& tokenizer) {
    if (tokenizer.at("model").value("type", "Unigram") != "Unigram") {
      text::reject(file, kNotUnigram);
    }
    tokenizer.at("model").at("vocab").get_to(model.pieces);
    // transformers takes the table from among the normalisers, and nothing else.
    const json normalizer = tokenizer.value("normalizer", json());
    for (const json& step :
         normalizer.contains("normalizers") ? normalizer.at("normalizers") : json::array({normalizer})) {
      if (step.contains("precompiled_charsmap")) {
        table = decode_base64(step.at("precompiled_charsmap").get<std::string>(), file);
        break;
      }
    }
  });
  model.map = std::make_unique<text::CharacterMap>(text::CharacterMap::model_around(table), file);
  return model;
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
  UnigramModel model = is_json ? read_unigram_json(file) : read_sentencepiece(file, settings);
  for (int i = 0; i < settings.extra_ids; ++i) {
    settings.added.push_back({sentinel(i)});
  }
  return text::make_tokenizer(std::make_unique<T5Segmenter>(std::move(model), file), settings,
                              /*with_start_token=*/false);
}

} // namespace dt::diffusion
