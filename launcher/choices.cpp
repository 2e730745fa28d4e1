#include "launcher/choices.h"

#include <dt/errors.h>

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/settings.h"
#include "base/text.h"

namespace dt::launcher {
namespace {

bool agree(const Offer& first, const Offer& second) {
  return lower_case(first.value) == lower_case(second.value) ||
         (as_number(first.value) && as_number(first.value) == as_number(second.value));
}

std::string flag_of(const Offer& offer) {
  return "--" + offer.flag + (offer.value.empty() ? "" : " " + offer.value);
}

} // namespace

void Choices::name_file(Source source, std::string name, std::string remedy) {
  records_[source].file = std::move(name);
  records_[source].remedy = std::move(remedy);
}

void Choices::offer(Offer offer) {
  for (const Offer& other : offers_) {
    if (other.source == offer.source && other.flag == offer.flag) {
      if (!agree(other, offer)) {
        refuse(offer.source, offer.key,
               fmt::format("and {}{} disagree on {}: {} or {}. Keep one.", offer.source == Source::Flags ? "--" : "",
                           other.key, offer.flag, offer.value, other.value));
      }
      return;
    }
  }
  offers_.push_back(std::move(offer));
}

std::optional<Offer> Choices::find(std::string_view flag) const {
  std::optional<Offer> best;
  for (const Offer& offer : offers_) {
    if (offer.flag == flag && (!best || offer.source < best->source)) {
      best = offer;
    }
  }
  return best;
}

std::vector<Offer> Choices::winners() const {
  std::vector<Offer> result = offers_;
  std::erase_if(result, [&](const Offer& offer) { return find(offer.flag)->source != offer.source; });
  return result;
}

std::optional<int> Choices::count(std::string_view flag) const {
  const auto offer = find(flag);
  if (!offer) {
    return std::nullopt;
  }
  const std::string_view text = offer->value;
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end() || number < 1) {
    refuse(offer->source, offer->key, fmt::format(R"(cannot be "{}": give a whole number from 1 up.)", text));
  }
  return number;
}

void Choices::unneeded(Source source, const std::string& key, std::string_view reason) {
  std::vector<Unneeded>& groups = records_[source].unneeded;
  auto group = std::ranges::find(groups, reason, &Unneeded::reason);
  if (group == groups.end()) {
    group = groups.insert(groups.end(), {std::string(reason), {}});
  }
  const std::string name = source == Source::Flags ? "--" + key : key.substr(key.rfind('.') + 1);
  if (std::ranges::count(group->keys, name) == 0) {
    group->keys.push_back(name);
  }
}

void Choices::refuse(Source source, std::string_view key, std::string_view rest) const {
  const auto record = records_.find(source);
  if (record == records_.end() || record->second.file.empty()) {
    throw InputError(fmt::format("{}{} {}", source == Source::Flags ? "--" : "", key, rest));
  }
  throw InputError(fmt::format("in {}, {} {}{}", record->second.file, key, rest, record->second.remedy));
}

std::string Choices::describe_file(Source source) const {
  std::string given;
  std::string overruled;
  for (const Offer& offer : offers_) {
    // These only steer how other keys are read, or end in a refusal.
    const bool hidden = offer.flag == "distributed_type" || offer.flag == "hostfile" || offer.flag == "num_machines";
    if (offer.source == source && !hidden) {
      const Offer winner = *find(offer.flag);
      const bool stands = winner.source == source || (agree(offer, winner) && offer.objection.empty());
      (stands ? given : overruled) += " " + flag_of(offer);
    }
  }
  return fmt::format("{} gives{}{}.", records_.at(source).file, given.empty() ? " no flags" : given,
                     overruled.empty() ? "" : "; overruled:" + overruled);
}

std::vector<std::string> Choices::notes() const {
  std::vector<std::string> lines;
  for (const Source source : {Source::Flags, Source::AccelerateFile, Source::DeepSpeedFile}) {
    const auto record = records_.find(source);
    if (record == records_.end()) {
      continue;
    }
    if (source != Source::Flags) {
      lines.push_back(describe_file(source));
    }
    std::vector<std::string> groups;
    for (const Unneeded& group : record->second.unneeded) {
      groups.push_back(fmt::format("{} ({})", fmt::join(group.keys, ", "), group.reason));
    }
    if (!groups.empty()) {
      lines.push_back(
          fmt::format("not needed{}: {}.", source == Source::Flags ? "" : " in that file", fmt::join(groups, "; ")));
    }
  }
  return lines;
}

bool is_setting(std::string_view flag) {
  return std::ranges::count(settings(), flag, &Setting::name) > 0;
}

std::optional<double> as_number(std::string_view text) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() && std::isfinite(number) ? std::optional(number) : std::nullopt;
}

std::optional<bool> as_truth(std::string_view text) {
  const std::string word = lower_case(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") {
    return true;
  }
  if (word == "false" || word == "no" || word == "off" || word == "0") {
    return false;
  }
  return std::nullopt;
}

} // namespace dt::launcher
