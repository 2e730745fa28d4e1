// Runs the readers of data for the Python tests: one JSON request a line in, one reply a line out. With a request as
// its argument it does what a trainer does before step 1, on any number of ranks.

#include <nlohmann/json.hpp>

#include "base/text_encoding.h"
#include "dt/run.h"
#include "examples/data/check.h"
#include "examples/data/dataset.h"
#include "examples/data/encoding.h"
#include "examples/data/folder.h"
#include "tests/support/probe.h"

namespace dt::examples {
namespace {

using nlohmann::json;

std::string text_at(const json& request, const char* key, const char* otherwise = "") {
  return request.value(key, std::string(otherwise));
}

Size size_from(const json& pair) {
  return {pair.at(0).get<int>(), pair.at(1).get<int>()};
}

std::string bytes_in(const ImageRef& image) {
  std::string bytes;
  image.with_contents([&](std::string_view contents) { bytes = contents; });
  return bytes;
}

json image(const json& request) {
  const std::string path = text_at(request, "path");
  const std::map<std::string, Content> contents = {
      {"", Content::Colour}, {"mask", Content::Mask}, {"alpha", Content::Alpha}};
  const ImageRef file(path);
  const std::string bytes = bytes_in(file);
  Image result =
      ImageFile(bytes, path).decode(contents.at(text_at(request, "content")), request.value("background", kWhite));
  const Size header = file.read_size();
  if (request.contains("size")) {
    Framing framing = centred(result.size(), size_from(request["size"]));
    if (request.contains("scaled")) {
      framing = {size_from(request["scaled"]), framing.size, request["left"], request["top"], request["flipped"]};
    }
    result = frame(result, framing, filters_by_name().at(text_at(request, "filter")));
  }
  if (request.contains("jpeg")) {
    write_file(text_at(request, "jpeg"), encode_jpeg(result));
  }
  return {{"shape", {result.height, result.width, Image::kChannels}},
          {"pixels", result.pixels},
          {"header", {header.width, header.height}}};
}

void use_encoding_of(const json& request) {
  setenv(kTextEncodingVariable, text_at(request, "text_encoding").c_str(), 1);
}

json text(const json& request) {
  use_encoding_of(request);
  return read_text(text_at(request, "path"), 1000);
}

std::vector<Record> records_of(const json& request, Problems& problems) {
  Notes notes;
  use_encoding_of(request);
  if (request.contains("folder")) {
    const std::map<std::string, std::vector<CaptionSource>> sources = {
        {"", {}}, {"files", {CaptionSource::Files}}, {"names", {CaptionSource::FileNames}}};
    FolderOptions options{.folder = text_at(request, "folder"),
                          .flag = "--folder",
                          .may_be_empty = request.contains("may_be_empty"),
                          .captions = sources.at(text_at(request, "captions"))};
    if (request.contains("captions_folder")) {
      options.captions_folder = text_at(request, "captions_folder");
    }
    if (request.contains("masks_folder")) {
      options.overlay = Content::Mask;
      options.overlay_folder = text_at(request, "masks_folder");
    }
    return read_image_folder(options, problems, notes);
  }
  DatasetOptions options{.source = text_at(request, "path"),
                         .caption_column = {text_at(request, "caption", "text"), "--caption_column"},
                         .config_name = text_at(request, "config"),
                         .hub = {.cache_dir = text_at(request, "hub")},
                         .cache_dir = text_at(request, "cache")};
  for (const std::string& name : request.value("columns", std::vector<std::string>{"image", "edges"})) {
    options.image_columns.push_back({name, "--" + name + "_column"});
  }
  return read_dataset(options, problems, notes);
}

/// Each record as its images, by name or as their bytes, and then its captions.
json records(const json& request) {
  Problems problems;
  json rows = json::array();
  for (const Record& record : records_of(request, problems)) {
    json& row = rows.emplace_back(json::array());
    for (const ImageRef& image : record.images) {
      const std::string bytes = request.contains("bytes") ? bytes_in(image) : "";
      row.push_back(bytes.empty() ? json(image.name()) : json(std::vector<std::uint8_t>(bytes.begin(), bytes.end())));
    }
    row.push_back(record.captions);
  }
  return {{"rows", rows}, {"problems", problems}};
}

/// Encodes each image, in a square or a wide frame, as the means of its rows. Leaves what it did in OUTPUT/RANK.json.
void prepare(json request) {
  Engine engine;
  Console console(engine.rank());
  const std::string rank = std::to_string(engine.rank());
  request.update(request.value("on rank " + rank, json::object()));
  Problems problems;
  std::vector<Record> all = records_of(request, problems);
  const std::filesystem::path output = text_at(request, "output");
  check_records(
      engine, console, {all}, problems,
      {.threads = 2, .cache_dir = text_at(request, "cache"), .output_dir = output, .sizes_shape_tensors = true});

  const int side = request.value("side", 4);
  std::vector<std::pair<const ImageRef*, Framing>> inputs;
  Encoding encoding{.noun = "image", .batch_size = 2};
  for (const Record& record : all) {
    for (const ImageRef& image : record.images) {
      const Size size = image.size().width > image.size().height ? Size{2 * side, side / 2} : Size{side, side};
      const Framing framing = inputs.emplace_back(&image, centred(image.size(), size)).second;
      encoding.inputs.push_back(image.key(framing, Filter::Bilinear));
      encoding.sizes.push_back(size);
    }
  }
  json report = {{"batches", json::array()}, {"entries", json::array()}};
  encoding.prepare = [&](std::size_t i) -> Tensors {
    return {{"pixels", to_tensor(inputs[i].first->load(inputs[i].second, Filter::Bilinear))}};
  };
  encoding.encode = [&](const Tensors& batch) -> Tensors {
    report["batches"].push_back(batch.at("pixels").sizes().vec());
    return {{"means", batch.at("pixels").mean({1, 3})}};
  };
  const Cache cache(text_at(request, "cache"), "means",
                    digest_of_file(InputFile(text_at(request, "model") + "/weights")));
  const Entries entries = encode_all(engine, console, cache, encoding, 2);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor means = entries(i).at("means");
    const auto* values = means.const_data_ptr<float>();
    report["entries"].push_back(std::vector(values, values + means.numel()));
  }
  write_file(output / (rank + ".json"), report.dump());
}

} // namespace
} // namespace dt::examples

int main(int argc, char** argv) {
  using namespace dt::examples;
  if (argc > 1) {
    return dt::run([&] { prepare(json::parse(argv[1])); });
  }
  dt::testing::serve({{"image", image}, {"records", records}, {"text", text}});
}
