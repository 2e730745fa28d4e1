#include "partition/coordinator.h"

#include <algorithm>
#include <functional>

namespace dt::partition {

std::vector<std::int64_t> Note::encode() const {
  std::vector<std::int64_t> words(3 + text.size());
  words[0] = static_cast<std::int64_t>(kind);
  words[1] = key;
  words[2] = count;
  std::ranges::copy(text, words.begin() + 3);
  return words;
}

Note Note::decode(const std::vector<std::int64_t>& words) {
  return {static_cast<Kind>(words.at(0)), words.at(1), words.at(2), std::string(words.begin() + 3, words.end())};
}

Coordinator::Coordinator(int ranks, Clock::duration patience) : patience_(patience), ranks_(ranks) {}

void Coordinator::hear(int rank, const Note& note, Clock::time_point now) {
  if (note.kind == Note::Kind::Join) {
    ranks_[rank].joined.push_back(note);
  } else if (note.kind == Note::Kind::Parked) {
    ranks_[rank].parked_at = note.count;
  } else if (note.kind == Note::Kind::Failed) {
    failed_rank_ = failed_rank_.value_or(rank);
  } else if (note.count == announced_[note.key]) {
    hear_wish(rank, note, now);
  }
}

void Coordinator::hear_wish(int rank, const Note& note, Clock::time_point now) {
  auto wish = std::ranges::find(wishes_, note.key, &Wish::key);
  if (wish == wishes_.end()) {
    wish = wishes_.insert(wish, {note.key, std::vector<bool>(ranks_.size()), std::nullopt});
  }
  wish->wanted_by[rank] = note.kind != Note::Kind::Withdraw;
  if (note.kind == Note::Kind::Need && !wish->needed_since) {
    wish->needed_since = now;
  }
  if (std::ranges::none_of(wish->wanted_by, std::identity{})) {
    wishes_.erase(wish);
  }
}

bool Coordinator::due(const Wish& wish, Clock::time_point now) const {
  if (wish.needed_since && now - *wish.needed_since >= patience_) {
    return true;
  }
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (!wish.wanted_by[rank] && ranks_[rank].parked_at <= joint_announced_) {
      return false;
    }
  }
  return true;
}

std::optional<Note> Coordinator::next(Clock::time_point now) {
  if (stopped_) {
    return std::nullopt;
  }
  if (failed_rank_) {
    stopped_ = true;
    return Note{.kind = Note::Kind::StopForFailure, .key = *failed_rank_};
  }
  // Joint tasks first: running one unparks its ranks, which may then want the same keys.
  if (auto joint = next_joint()) {
    return joint;
  }
  const auto wish = std::ranges::find_if(wishes_, [&](const Wish& candidate) { return due(candidate, now); });
  if (wish == wishes_.end()) {
    return std::nullopt;
  }
  const std::int64_t key = wish->key;
  wishes_.erase(wish);
  ++announced_[key];
  return Note{.kind = Note::Kind::RunKeyed, .key = key};
}

std::optional<Note> Coordinator::next_joint() {
  if (std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.joined.empty(); })) {
    return std::nullopt;
  }
  const std::string first = ranks_[0].joined.front().text;
  const auto other = std::ranges::find_if(ranks_, [&](const Rank& rank) { return rank.joined.front().text != first; });
  if (other == ranks_.end()) {
    for (Rank& rank : ranks_) {
      rank.joined.pop_front();
    }
    ++joint_announced_;
    return Note{.kind = Note::Kind::RunJoint};
  }
  if (drop_tentative()) {
    return Note{.kind = Note::Kind::DropTentative};
  }
  stopped_ = true;
  std::string text = "rank 0 is at ";
  text.append(first).append(" while rank ").append(std::to_string(other - ranks_.begin()));
  return Note{.kind = Note::Kind::StopForMismatch, .text = text.append(" is at ").append(other->joined.front().text)};
}

bool Coordinator::drop_tentative() {
  bool any = false;
  for (Rank& rank : ranks_) {
    if (rank.joined.front().key != 0) {
      rank.joined.pop_front();
      any = true;
    }
  }
  return any;
}

} // namespace dt::partition
