#include "examples/training/samples.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/text.h"
#include "examples/support/flags.h"
#include "examples/support/random.h"
#include "examples/training/sample_order.h"

namespace dt::examples {
namespace {

std::string title_of(CaptionSource source, const SampleOptions& options) {
  switch (source) {
    case CaptionSource::Column:
      return fmt::format(R"(the column "{}")", printable(options.dataset->caption_column.name));
    case CaptionSource::Files:
      return "caption files";
    case CaptionSource::FileNames:
      return "the names of files";
    case CaptionSource::FolderNames:
      return "the names of folders";
    case CaptionSource::Prompt:
      break;
  }
  return "--instance_prompt";
}

/// A long caption is cut between words.
std::string excerpt_of(const std::string& caption) {
  constexpr std::size_t kLongest = 200;
  const std::size_t end = caption.find(' ', kLongest);
  return printable(caption.substr(0, end)) + (end == std::string::npos ? "" : " ...");
}

/// Gives a line for each source that gave a caption, and for caption files if they were looked for.
std::vector<std::string> describe_captions(const std::vector<Record>& records, const SampleOptions& options) {
  struct Tally {
    std::size_t count = 0;
    std::size_t empty = 0;
    const Record* example = nullptr;
  };
  std::map<CaptionSource, Tally> tallies;
  if (std::ranges::count(options.folder.captions, CaptionSource::Files) > 0) {
    tallies[CaptionSource::Files] = {};
  }
  for (const Record& record : records) {
    Tally& tally = tallies[record.caption_source];
    ++tally.count;
    tally.empty += record.captions[0].empty() ? 1 : 0;
    if (tally.example == nullptr || tally.example->captions[0].empty()) {
      tally.example = &record;
    }
  }
  std::vector<std::string> lines;
  for (const auto& [source, tally] : tallies) {
    std::string& line =
        lines.emplace_back(fmt::format("Captions from {}: {} of {}{}.", title_of(source, options), tally.count,
                                       records.size(), tally.empty > 0 ? fmt::format(", {} empty", tally.empty) : ""));
    if (tally.example != nullptr) {
      line += fmt::format(R"( {} has "{}".)", tally.example->images[0].name(), excerpt_of(tally.example->captions[0]));
    }
  }
  return lines;
}

std::vector<std::string> describe_images(const std::vector<Record>& records, const SampleOptions& options) {
  const std::filesystem::path& source = options.dataset ? options.dataset->source : options.folder.folder;
  std::vector lines = {fmt::format("Images: {}, from {}.", records.size(), printable(source.string()))};
  if (options.dataset) {
    return lines;
  }
  const auto folder_of = [](const Record& record) {
    const std::string name = record.images[0].name();
    return name.substr(0, name.rfind('/') + 1);
  };
  for (auto first = records.begin(); first != records.end();) {
    const std::string folder = folder_of(*first);
    const auto end =
        std::partition_point(first, records.end(), [&](const Record& r) { return folder_of(r) == folder; });
    if (folder.size() > printable((source / "").string()).size() || end != records.end()) {
      lines.push_back(
          fmt::format("  {} in {}, with repeats {}", end - first, folder, first->repeats * options.repeats));
    }
    first = end;
  }
  return lines;
}

/// Moves the records at the `places`, which ascend, into the result.
std::vector<Record> take_out(std::vector<Record>& records, const std::vector<std::size_t>& places) {
  std::vector<Record> taken;
  std::vector<Record> left;
  for (std::size_t place = 0; place < records.size(); ++place) {
    const bool goes = taken.size() < places.size() && places[taken.size()] == place;
    (goes ? taken : left).push_back(std::move(records[place]));
  }
  records = std::move(left);
  return taken;
}

/// The count is rounded down, as in kohya's trainers, but never to none.
std::vector<Record> hold_out(std::vector<Record>& records, const SampleOptions& options, Notes& notes) {
  constexpr double kRounding = 1e-9;
  const auto count = std::max<std::size_t>(
      static_cast<std::size_t>((static_cast<double>(records.size()) * options.held_out_share) + kRounding), 1);
  if (count >= records.size()) {
    Flags::refuse("validation_split",
                  fmt::format("would hold out all {} of the images. Add images, or leave it out.", records.size()));
  }
  std::vector<Record> held_out =
      take_out(records, random_subset(records.size(), count, derive_seed(options.held_out_seed, kHeldOutImages)));
  for (const Record& record : held_out) {
    notes.add("--validation_split holds these images out, so they are not trained on.", record.images[0].name());
  }
  return held_out;
}

} // namespace

Samples read_samples(const SampleOptions& options, const CaptionOptions& captions, Problems& problems, Notes& notes) {
  Samples samples{.trained = options.dataset ? read_dataset(*options.dataset, problems, notes)
                                             : read_image_folder(options.folder, problems, notes)};
  std::vector<Record>& records = samples.trained;
  complete_captions(records, captions, problems, notes);
  samples.description = describe_images(records, options);
  if (options.most && *options.most < records.size()) {
    records = take_out(records, random_subset(records.size(), *options.most, options.seed));
    samples.description.push_back(fmt::format("--max_train_samples keeps {} of them.", records.size()));
  }
  std::ranges::move(describe_captions(records, options), std::back_inserter(samples.description));
  if (options.held_out_share > 0) {
    samples.held_out = hold_out(records, options, notes);
    samples.description.push_back(
        fmt::format("Held out: {}, which leaves {} to train on.", samples.held_out.size(), records.size()));
  }
  for (std::size_t place = 0; place < records.size(); ++place) {
    samples.epoch.insert(samples.epoch.end(), records[place].repeats * options.repeats, place);
  }
  return samples;
}

} // namespace dt::examples
