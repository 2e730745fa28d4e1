#include "examples/data/captions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <boost/algorithm/string/replace.hpp>

#include <algorithm>
#include <vector>

#include "base/text.h"
#include "examples/support/random.h"

namespace dt::examples {
namespace {

constexpr std::string_view kTrigger = "[trigger]";
constexpr std::string_view kTriggerName = "[name]";
constexpr std::size_t kNowhere = std::string_view::npos;

// These are the streams of a caption's seed. Changing one changes every seeded run.
constexpr std::uint64_t kWildcardStream = 0;
constexpr std::uint64_t kShuffleStream = 1;
constexpr std::uint64_t kTagDropoutStream = 2;

std::vector<std::string_view> split_at(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t start = 0, end = 0; end != kNowhere; start = end + 1) {
    end = text.find(separator, start);
    parts.push_back(text.substr(start, end - start));
  }
  return parts;
}

/// Gives the parts without the blanks around them, and leaves the empty ones out.
std::vector<std::string_view> filled_parts(std::string_view text, char separator) {
  std::vector<std::string_view> parts = split_at(text, separator);
  std::ranges::transform(parts, parts.begin(), trimmed);
  std::erase(parts, "");
  return parts;
}

/// Says whether `inner` stands between an `opening` and the next `closing`.
bool encloses(std::string_view text, char opening, char inner, char closing) {
  for (std::size_t start = text.find(opening); start != kNowhere;) {
    const std::size_t end = text.find(closing, start);
    if (end != kNowhere && text.substr(start, end - start).find(inner) != kNowhere) {
      return true;
    }
    start = text.find(opening, end);
  }
  return false;
}

/// Says whether the text has a weight such as that of "(red:1.2)". A tag such as "(re:zero)" has none.
bool has_weight(std::string_view text) {
  for (std::size_t colon = text.find(':'); colon != kNowhere; colon = text.find(':', colon + 1)) {
    const std::size_t end = text.find_first_not_of("0123456789. ", colon + 1);
    if (end != kNowhere && end > colon + 1 && text[end] == ')') {
      return true;
    }
  }
  return false;
}

void check_dialects(const std::string& caption, const Record& record, const CaptionOptions& options, Problems& problems,
                    Notes& notes) {
  const auto note = [&](const char* remark) { notes.add(remark, record.images[0].name()); };
  const std::string lower = caption.find('[') != kNowhere ? lower_case(caption) : "";
  const auto holds = [&](std::string_view placeholder) { return lower.find(placeholder) != kNowhere; };
  const bool has_trigger = options.prompt && !options.prompt->empty();
  if (has_trigger && (holds(kTrigger) || holds(kTriggerName))) {
    note("in the captions of these images, --instance_prompt takes the place of [trigger] and [name].");
  } else if (holds(kTrigger)) {
    problems.push_back(fmt::format("the caption of {} holds {}. Say with --instance_prompt what that stands for.",
                                   record.images[0].name(), kTrigger));
  }
  if (!options.wildcards && trimmed(caption).find('\n') != kNowhere) {
    note("the captions of these images have several lines, which are joined. --enable_wildcard draws one at each use.");
  }
  if (!options.wildcards && encloses(caption, '{', '|', '}')) {
    note("the captions of these images hold {a|b}, which is trained as written. --enable_wildcard draws one of them.");
  }
  if (has_weight(caption) || holds("[filewords]") || (holds(kTriggerName) && !has_trigger) ||
      caption.find("|||") != kNowhere) {
    note(
        "the captions of these images hold another program's syntax, such as (word:1.2), [filewords], [name] or |||, "
        "which is trained as written.");
  }
}

std::string draw_wildcards(std::string_view text, Random random) {
  std::string drawn;
  while (!text.empty()) {
    const bool escaped = text.starts_with("{{") || text.starts_with("}}");
    const std::size_t end = !escaped && text.front() == '{' ? text.find('}') : kNowhere;
    if (end == kNowhere || end == 1) {
      drawn += text.front();
      text.remove_prefix(escaped ? 2 : 1);
    } else {
      const std::vector<std::string_view> choices = split_at(text.substr(1, end - 1), '|');
      drawn += choices[random.below(choices.size())];
      text.remove_prefix(end + 1);
    }
  }
  return drawn;
}

bool has_wildcards(std::string_view caption, const CaptionOptions& options) {
  return options.wildcards && caption.find_first_of("{}") != kNowhere;
}

bool has_free_tags(std::string_view caption, const CaptionOptions& options) {
  return (options.shuffle || options.tag_dropout > 0) &&
         filled_parts(caption, ',').size() > options.kept_tags + (options.tag_dropout > 0 ? 0 : 1);
}

} // namespace

void complete_captions(std::span<Record> records, const CaptionOptions& options, Problems& problems, Notes& notes) {
  const bool some_have_their_own =
      std::ranges::any_of(records, [](const Record& record) { return !record.captions.empty(); });
  const std::string prefix = options.prefix.empty() ? "" : with_trigger(options.prefix, options) + " ";
  const std::string suffix = options.suffix.empty() ? "" : " " + with_trigger(options.suffix, options);
  for (Record& record : records) {
    if (record.captions.empty()) {
      record.captions = {options.prompt.value_or("")};
      record.caption_source = CaptionSource::Prompt;
      if (!options.prompt) {
        problems.push_back(record.images[0].name() +
                           " has no caption. Write one in a .txt file of its name, or give --instance_prompt.");
      } else if (some_have_their_own) {
        notes.add(
            fmt::format(R"(these images have no caption of their own, so theirs is "{}".)", printable(*options.prompt)),
            record.images[0].name());
      }
    }
    std::vector<std::string> completed;
    for (const std::string& written : record.captions) {
      check_dialects(written, record, options, problems, notes);
      std::string caption = with_trigger(written, options);
      std::vector<std::string_view> lines = filled_parts(caption, '\n');
      if (!options.wildcards || lines.empty()) {
        std::ranges::replace(caption, '\n', ' ');
        lines = {caption};
      }
      for (const std::string_view line : lines) {
        completed.push_back(fmt::format("{}{}{}", prefix, line, suffix));
      }
    }
    record.captions = std::move(completed);
  }
}

std::string with_trigger(std::string text, const CaptionOptions& options) {
  if (options.prompt && !options.prompt->empty() && text.find('[') != kNowhere) {
    boost::algorithm::ireplace_all(text, kTrigger, *options.prompt);
    boost::algorithm::ireplace_all(text, kTriggerName, *options.prompt);
  }
  return text;
}

bool caption_varies(std::string_view caption, const CaptionOptions& options) {
  return has_wildcards(caption, options) || has_free_tags(caption, options);
}

std::string vary_caption(std::string_view caption, const CaptionOptions& options, std::uint64_t seed) {
  std::string text = has_wildcards(caption, options)
                         ? draw_wildcards(caption, Random(derive_seed(seed, kWildcardStream)))
                         : std::string(caption);
  if (!has_free_tags(text, options)) {
    return text;
  }
  const std::vector<std::string_view> tags = filled_parts(text, ',');
  const std::span free = std::span(tags).subspan(options.kept_tags);
  const std::vector<std::size_t> order = Random(derive_seed(seed, kShuffleStream)).permutation(free.size());
  std::vector<std::string_view> shown(tags.begin(), tags.end() - std::ssize(free));
  Random dropout(derive_seed(seed, kTagDropoutStream));
  for (std::size_t place = 0; place < free.size(); ++place) {
    if (dropout.uniform() >= options.tag_dropout) {
      shown.push_back(free[options.shuffle ? order[place] : place]);
    }
  }
  return fmt::to_string(fmt::join(shown, ", "));
}

} // namespace dt::examples
