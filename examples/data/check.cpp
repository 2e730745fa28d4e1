#include "examples/data/check.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <sstream>
#include <unordered_map>

#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/data/ranks.h"
#include "examples/support/read_ahead.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostPairsNoted = 10;

struct Facts {
  Digest digest;
  Size size;
  /// Empty if it decodes.
  std::string fault;
};

/// The sizes of the contents that are known to decode, as lines of "DIGEST WIDTH HEIGHT". Losing it only costs time.
class Memo {
 public:
  explicit Memo(fs::path file) : file_(std::move(file)), stored_(is_file(file_) ? read_file(file_) : "") {
    // A checksum leads, so that no damaged size is believed.
    const std::size_t head = std::min(stored_.find('\n'), stored_.size());
    std::istringstream lines(stored_.substr(0, head) == digest_of(stored_.substr(head)) ? stored_.substr(head) : "");
    Digest digest;
    for (Size size; lines >> digest >> size.width >> size.height;) {
      sizes_[digest] = size;
    }
  }

  [[nodiscard]] std::optional<Size> find(const Digest& digest) const {
    const auto found = sizes_.find(digest);
    return found == sizes_.end() ? std::nullopt : std::optional(found->second);
  }

  void replace(const std::vector<Facts>& all) const {
    std::string text;
    for (const Facts& facts : all) {
      text += fmt::format("\n{} {} {}", facts.digest, facts.size.width, facts.size.height);
    }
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
  std::unordered_map<Digest, Size> sizes_;
};

Facts examine(const ImageRef& image, const Memo& memo) {
  try {
    Facts facts;
    image.with_contents([&](std::string_view bytes) {
      facts.digest = digest_of(bytes);
      const std::optional<Size> known = memo.find(facts.digest);
      facts.size = known ? *known : decode_image(bytes, image.name()).size();
    });
    return facts;
  } catch (const InputError& error) {
    return {.fault = error.what()};
  }
}

/// Ranks exchange doubles. Facts travel as six whole numbers and their negatives, so that one reduction to the
/// largest gives the least as well, and shows where machines disagree.
class FactTable {
 public:
  explicit FactTable(std::size_t count) : numbers_(count * 2 * kNumbers, std::numeric_limits<double>::lowest()) {}

  void set(std::size_t place, const Facts& facts) {
    std::array<double, kNumbers> values{};
    for (std::size_t i = 0; i < kWords && facts.fault.empty(); ++i) {
      values[i] = static_cast<double>(std::stoul(facts.digest.substr(i * kWordDigits, kWordDigits), nullptr, 16));
    }
    values[kWords] = facts.size.width;
    values[kWords + 1] = facts.size.height;
    for (std::size_t i = 0; i < kNumbers; ++i) {
      numbers_[start_of(place) + i] = values[i];
      numbers_[start_of(place) + kNumbers + i] = -values[i];
    }
  }

  /// Collective.
  void combine(Engine& engine) { numbers_ = engine.all_reduce(std::move(numbers_), Reduction::Max); }

  [[nodiscard]] bool is_bad_somewhere(std::size_t place) const {
    return numbers_[start_of(place) + kNumbers + kWords] == 0;
  }

  [[nodiscard]] bool is_agreed(std::size_t place) const {
    const double* most = &numbers_[start_of(place)];
    return std::equal(most, most + kNumbers, most + kNumbers, [](double high, double low) { return high == -low; });
  }

  [[nodiscard]] Facts at(std::size_t place) const {
    const double* values = &numbers_[start_of(place)];
    Facts facts{.size = {static_cast<int>(values[kWords]), static_cast<int>(values[kWords + 1])}};
    for (std::size_t i = 0; i < kWords; ++i) {
      facts.digest += fmt::format("{:0{}x}", static_cast<std::uint32_t>(values[i]), kWordDigits);
    }
    return facts;
  }

 private:
  static constexpr std::size_t kWords = 4;
  static constexpr std::size_t kWordDigits = 8;
  static constexpr std::size_t kNumbers = kWords + 2;

  static std::size_t start_of(std::size_t place) { return place * 2 * kNumbers; }

  std::vector<double> numbers_;
};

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

/// Collective.
void examine_all(Engine& engine, Console& console, const std::vector<ImageRef*>& images, Problems& problems,
                 const CheckOptions& options) {
  // One for each data set, so that a cache which many share does not slow any of them down.
  const Digest name = digest_of(fs::absolute(images[0]->name()).parent_path().string());
  const Memo memo(options.cache_dir / kCacheVersion / "checked" / name);
  const Share share = share_of_machine(engine);
  ImageRef::limit_memory(*engine.config().host_memory / static_cast<std::int64_t>(share.count));
  std::vector<std::size_t> own;
  for (std::size_t i = 0; i < images.size(); ++i) {
    if (share.takes(i)) {
      own.push_back(i);
    }
  }

  FactTable table(images.size());
  ReadAhead<Facts> reader(
      own.size(), [&](std::size_t turn) { return examine(*images[own[turn]], memo); }, options.threads,
      std::size_t{16} * options.threads);
  Progress progress(console, "Checking images", std::ssize(images), "image");
  for (const std::size_t place : own) {
    const Facts facts = reader.next();
    table.set(place, facts);
    if (!facts.fault.empty()) {
      problems.push_back(facts.fault);
    }
    progress.update(static_cast<std::int64_t>(std::min(images.size(), place + share.count)));
  }
  table.combine(engine);

  std::vector<Facts> sound;
  for (std::size_t i = 0; i < images.size(); ++i) {
    if (table.is_bad_somewhere(i)) {
      continue;
    }
    if (table.is_agreed(i)) {
      const Facts& facts = sound.emplace_back(table.at(i));
      images[i]->set_checked(facts.digest, facts.size);
    } else if (engine.rank() == 0) {
      problems.push_back(images[i]->name() + " is not the same file on every machine. Copy it to all of them again.");
    }
  }
  if (engine.local_rank() == 0) {
    memo.replace(sound);
  }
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
    console.say(fmt::format(
        "note: in {} of the pairs the images' proportions differ, so they will not line up:{}", pairs.size(),
        indented_list(pairs, kMostPairsNoted, options.output_dir / "mismatched_pairs.txt", writes)));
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
