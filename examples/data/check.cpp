#include "examples/data/check.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <sstream>
#include <unordered_map>

#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/data/ranks.h"
#include "examples/support/read_ahead.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostNoted = 10;

struct Facts : ImageFacts {
  /// This is empty if the image decodes.
  std::string fault;
};

std::string line_of(const ImageFacts& facts) {
  return fmt::format("{} {} {} {} {:d}", facts.digest, facts.size.width, facts.size.height, facts.decoding_bytes,
                     facts.flat);
}

std::istream& operator>>(std::istream& lines, ImageFacts& facts) {
  return lines >> facts.digest >> facts.size.width >> facts.size.height >> facts.decoding_bytes >> facts.flat;
}

/// Holds the facts of the contents that are known to decode, and stores them a line each. Losing it only costs time.
class FactCache {
 public:
  explicit FactCache(fs::path file) : file_(std::move(file)), stored_(is_file(file_) ? read_file(file_) : "") {
    // A checksum leads, so that no damaged size is believed.
    const std::size_t head = std::min(stored_.find('\n'), stored_.size());
    std::istringstream lines(stored_.substr(0, head) == digest_of(stored_.substr(head)) ? stored_.substr(head) : "");
    for (ImageFacts facts; lines >> facts;) {
      add(facts);
    }
  }

  [[nodiscard]] std::optional<ImageFacts> find(const Digest& digest) const {
    const std::scoped_lock lock(mutex_);
    const auto found = known_.find(digest);
    return found == known_.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const ImageFacts& facts) {
    const std::scoped_lock lock(mutex_);
    known_[facts.digest] = facts;
  }

  void replace(std::string text) const {
    text = digest_of(text) + text;
    try {
      if (text != stored_) {
        write_file(file_, text);
      }
    } catch (const std::system_error&) { // NOLINT(bugprone-empty-catch): a full cache may be read-only.
    }
  }

 private:
  fs::path file_;
  std::string stored_;
  mutable std::mutex mutex_;
  std::unordered_map<Digest, ImageFacts> known_;
};

Facts examine(const ImageRef& image, Colour background, FactCache& cache) {
  try {
    Facts facts;
    image.with_contents([&](std::string_view bytes) {
      const Digest digest = digest_of(bytes);
      if (const std::optional<ImageFacts> known = cache.find(digest)) {
        facts = {*known};
        image.require_room(std::ssize(bytes) + facts.decoding_bytes);
      } else {
        facts = {image.examine(bytes, background)};
        facts.digest = digest;
        cache.add(facts);
      }
    });
    return facts;
  } catch (const InputError& error) {
    return {{.digest = "none"}, error.what()};
  }
}

/// Collective.
bool ranks_list_the_same(Engine& engine, const std::vector<const Record*>& records) {
  std::string outline;
  for (const Record* record : records) {
    outline += std::to_string(record->images.size());
    for (const std::string& caption : record->captions) {
      outline += digest_of(caption);
    }
  }
  return same_everywhere(engine, outline);
}

/// Says which images show nothing. A mask may well be of one colour.
void note_flat_images(Console& console, const std::vector<ImageRef*>& images, const std::vector<Facts>& facts,
                      const fs::path& list, bool writes) {
  std::vector<std::string> names;
  for (std::size_t i = 0; i < images.size(); ++i) {
    if (facts[i].flat && images[i]->content() == Content::Colour) {
      names.push_back(images[i]->name());
    }
  }
  if (!names.empty()) {
    console.say(
        fmt::format("note: {} of the images are one flat colour. If their content is in their transparency, "
                    "choose another --background_color:{}",
                    names.size(), indented_list(names, kMostNoted, list, writes)));
  }
}

/// Collective.
void examine_all(Engine& engine, Console& console, const std::vector<ImageRef*>& images, Problems& problems,
                 const CheckOptions& options) {
  // Each data set has a file of its own, so that a cache which many share does not slow any of them down.
  const Digest name =
      digest_of(fmt::format("{} {}", fs::absolute(images[0]->name()).parent_path().string(), options.background));
  FactCache cache(options.cache_dir / kCacheVersion / "checked" / name);
  const WorkShard share = share_of_machine(engine);
  ImageRef::limit_memory(*engine.config().host_memory / static_cast<std::int64_t>(share.count));
  std::vector<std::size_t> own;
  for (std::size_t i = 0; i < images.size(); ++i) {
    if (share.takes(i)) {
      own.push_back(i);
    }
  }

  std::string found; // It has a line for each image, with its place and its facts.
  // Handing a small image to a thread costs as much as checking it, so many images are handed out in runs.
  const std::size_t run = std::clamp<std::size_t>(own.size() / (std::size_t{64} * options.threads), 1, 32);
  const auto examine_run = [&](std::size_t turn) {
    std::vector<Facts> facts;
    for (std::size_t i = turn * run; i < std::min(own.size(), (turn + 1) * run); ++i) {
      facts.push_back(examine(*images[own[i]], options.background, cache));
    }
    return facts;
  };
  ReadAhead<std::vector<Facts>> reader((own.size() + run - 1) / run, examine_run, options.threads,
                                       std::size_t{16} * options.threads);
  std::vector<Facts> examined;
  Progress progress(console, "Checking images", std::ssize(images), "image");
  for (std::size_t i = 0; i < own.size(); ++i) {
    if (i % run == 0) {
      examined = reader.next();
    }
    const std::size_t place = own[i];
    const Facts& facts = examined[i % run];
    found += fmt::format("{} {}\n", place, line_of(facts));
    if (!facts.fault.empty()) {
      problems.push_back(facts.fault);
    }
    progress.update(static_cast<std::int64_t>(std::min(images.size(), place + share.count)));
  }

  // Each machine reports on every image once.
  std::vector<Facts> all(images.size());
  for (const std::string& report : gather_bytes(engine, std::move(found))) {
    std::istringstream lines(report);
    Facts facts;
    for (std::size_t place = 0; lines >> place >> facts;) {
      if (all[place].digest.empty() || facts.size == Size{}) {
        all[place] = facts;
      } else if (all[place].size != Size{} && all[place].digest != facts.digest) {
        all[place].fault =
            images[place]->name() + " is not the same file on every machine. Copy it to all of them again.";
      }
    }
  }
  std::string sound;
  for (std::size_t i = 0; i < images.size(); ++i) {
    if (!all[i].fault.empty()) {
      problems.push_back(all[i].fault);
    } else if (all[i].size != Size{}) {
      images[i]->set_checked(all[i].digest, all[i].size, options.background);
      sound += "\n" + line_of(all[i]);
    }
  }
  if (engine.local_rank() == 0) {
    cache.replace(sound);
  }
  note_flat_images(console, images, all, options.output_dir / "flat_images.txt", engine.local_rank() == 0);
}

/// Each image of a pair is framed by itself, so they line up unless their proportions differ by more than rounding.
std::vector<std::string> mismatched_pairs(const std::vector<const Record*>& records) {
  std::vector<std::string> pairs;
  for (const Record* record : records) {
    for (const ImageRef& other : record->images) {
      const Size a = record->images[0].size();
      const Size b = other.size();
      const double skew =
          std::abs((static_cast<double>(a.width) * b.height) - (static_cast<double>(b.width) * a.height));
      if (a != Size{} && b != Size{} && skew >= std::max({a.width, a.height, b.width, b.height})) {
        pairs.push_back(fmt::format("{} is {} x {}, and {} is {} x {}", record->images[0].name(), a.width, a.height,
                                    other.name(), b.width, b.height));
      }
    }
  }
  return pairs;
}

void rehearse(const std::vector<ImageRef*>& images, const CheckOptions& options) {
  constexpr Size kMadeUp{1024, 1024};
  const auto size_of = [&](std::size_t i) { return images[i]->read_size(); };
  ReadAhead<Size> reader(options.sizes_shape_tensors ? images.size() : 0, size_of, options.threads,
                         std::size_t{16} * options.threads);
  for (ImageRef* image : images) {
    image->set_checked(digest_of(image->name()), options.sizes_shape_tensors ? reader.next() : kMadeUp);
  }
}

} // namespace

void check_records(Engine& engine, Console& console, const std::vector<std::span<Record>>& lists, Problems problems,
                   const CheckOptions& options) {
  std::vector<const Record*> records;
  std::vector<ImageRef*> images;
  for (const std::span<Record> list : lists) {
    for (Record& record : list) {
      records.push_back(&record);
      for (ImageRef& image : record.images) {
        images.push_back(&image);
      }
    }
  }
  if (rehearsing()) {
    rehearse(images, options);
    return;
  }

  if (!ranks_list_the_same(engine, records)) {
    problems.emplace_back("the machines do not all have the same samples and captions. Copy the data to each again.");
  } else if (!images.empty()) {
    examine_all(engine, console, images, problems, options);
  }
  const bool writes = engine.local_rank() == 0;
  if (const auto pairs = mismatched_pairs(records); !pairs.empty()) {
    console.say(fmt::format("note: in {} of the pairs the images' proportions differ, so they will not line up:{}",
                            pairs.size(),
                            indented_list(pairs, kMostNoted, options.output_dir / "mismatched_pairs.txt", writes)));
  }

  problems = merge_lines(engine, problems);
  if (!problems.empty()) {
    const std::string report = report_of(problems, options.output_dir, writes);
    engine.barrier(); // The first rank to throw ends the others, and the report's file must be complete by then.
    throw InputError(report);
  }
  if (std::error_code ignored; writes) {
    fs::remove(options.output_dir / kReportName, ignored);
  }
}

} // namespace dt::examples
