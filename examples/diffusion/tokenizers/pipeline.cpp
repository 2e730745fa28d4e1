#include "examples/diffusion/tokenizers/pipeline.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <map>
#include <utility>

#include "dt/errors.h"
#include "examples/diffusion/tokenizers/text.h"

namespace dt::diffusion::text {
namespace {

/// Finds added tokens in a text: the leftmost, and of those the longest.
class TokenFinder {
 public:
  void add(std::string content, std::int64_t id, bool single_word) {
    if (content.empty()) {
      return;
    }
    std::vector<Entry>& entries = by_first_byte_[content.front()];
    const auto shorter =
        std::ranges::find_if(entries, [&](const Entry& entry) { return entry.content.size() < content.size(); });
    entries.insert(shorter, {std::move(content), id, single_word});
  }

  /// Appends the tokens' ids, and gives each stretch between them to `between` in its turn.
  void split(std::string_view text, Ids& ids, const std::function<void(std::string_view)>& between) const {
    std::size_t start = 0;
    for (std::size_t position = 0; position < text.size();) {
      const Entry* entry = longest_prefix(text.substr(position));
      const std::size_t end = position + (entry == nullptr ? 1 : entry->content.size());
      if (entry != nullptr && (!entry->single_word || stands_alone(text.substr(0, position), text.substr(end)))) {
        between(text.substr(start, position - start));
        ids.push_back(entry->id);
        start = end;
      }
      position = end;
    }
    between(text.substr(start));
  }

 private:
  struct Entry {
    std::string content;
    std::int64_t id;
    bool single_word;
  };

  static bool stands_alone(std::string_view before, std::string_view after) {
    return (before.empty() || !is_word_character(last_character(before))) &&
           (after.empty() || !is_word_character(take_character(after)));
  }

  [[nodiscard]] const Entry* longest_prefix(std::string_view text) const {
    if (const auto entries = by_first_byte_.find(text.front()); entries != by_first_byte_.end()) {
      for (const Entry& entry : entries->second) {
        if (text.starts_with(entry.content)) {
          return &entry;
        }
      }
    }
    return nullptr;
  }

  std::map<char, std::vector<Entry>> by_first_byte_; // Each list has its longest entry first.
};

class Pipeline final : public Tokenizer {
 public:
  Pipeline(std::unique_ptr<const Segmenter> segmenter, const Settings& settings, bool with_start_token)
      : segmenter_(std::move(segmenter)) {
    const Vocabulary& vocabulary = segmenter_->vocabulary();
    for (const auto& [token, id] : vocabulary) {
      vocab_size_ = std::max(vocab_size_, id + 1);
    }
    Vocabulary added;
    for (const AddedToken& token : settings.added) {
      if (added.contains(token.content)) {
        continue;
      }
      const auto known = vocabulary.find(token.content);
      const std::int64_t id = known == vocabulary.end() ? vocab_size_++ : known->second;
      added[token.content] = id;
      if (token.normalized) {
        normalized_tokens_.add(segmenter_->normalize(token.content), id, token.single_word);
      } else {
        raw_tokens_.add(token.content, id, token.single_word);
      }
    }
    const auto id_of = [&](const char* role) { return added.at(settings.special.at(role).content); };
    if (with_start_token) {
      start_ = {id_of("bos_token")};
    }
    end_ = id_of("eos_token");
    pad_ = id_of("pad_token");
  }

  [[nodiscard]] Ids encode(std::string_view text, std::int64_t length) const override {
    if (length <= std::ssize(start_)) {
      throw InputError("a sequence length of " + std::to_string(length) + " is too short: use at least " +
                       std::to_string(start_.size() + 1) + ".");
    }
    Ids ids = without_end(text);
    ids.resize(std::min<std::size_t>(ids.size(), length - 1));
    ids.push_back(end_);
    ids.resize(length, pad_);
    return ids;
  }

  [[nodiscard]] std::int64_t count(std::string_view text) const override { return std::ssize(without_end(text)) + 1; }

  [[nodiscard]] std::int64_t vocab_size() const override { return vocab_size_; }

 private:
  [[nodiscard]] Ids without_end(std::string_view text) const {
    require_utf8(text);
    Ids ids = start_;
    raw_tokens_.split(text, ids, [&](std::string_view raw) {
      normalized_tokens_.split(segmenter_->normalize(raw), ids,
                               [&](std::string_view plain) { segmenter_->segment(plain, ids); });
    });
    return ids;
  }

  std::unique_ptr<const Segmenter> segmenter_;
  TokenFinder raw_tokens_;
  TokenFinder normalized_tokens_;
  std::int64_t vocab_size_ = 0;
  Ids start_; // It holds the start token, or nothing.
  std::int64_t end_ = 0;
  std::int64_t pad_ = 0;
};

} // namespace

std::unique_ptr<Tokenizer> make_tokenizer(std::unique_ptr<const Segmenter> segmenter, const Settings& settings,
                                          bool with_start_token) {
  return std::make_unique<Pipeline>(std::move(segmenter), settings, with_start_token);
}

} // namespace dt::diffusion::text

namespace dt::diffusion {

std::unique_ptr<Tokenizer> stand_in_tokenizer(std::size_t added) {
  struct StandIn final : Tokenizer {
    explicit StandIn(std::int64_t entries) : size(entries) {}

    [[nodiscard]] text::Ids encode(std::string_view /*text*/, std::int64_t length) const override {
      return text::Ids(length);
    }
    // The start and the end count too.
    [[nodiscard]] std::int64_t count(std::string_view /*text*/) const override { return 3; }
    [[nodiscard]] std::int64_t vocab_size() const override { return size; }

    std::int64_t size;
  };
  return std::make_unique<StandIn>(1 + added);
}

} // namespace dt::diffusion
