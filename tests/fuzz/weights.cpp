// An input is a folder of a model or a checkpoint. It reaches the safetensors header, the index of shards, a model's
// config, the keys and shapes of a single-file checkpoint, and a checkpoint's manifest.

#include <nlohmann/json.hpp>

#include <sstream>

#include "base/text.h"
#include "dt/weights.h"
#include "examples/diffusion/files/single_file.h"
#include "examples/diffusion/models/config_file.h"
#include "runtime/checkpoint/manifest.h"
#include "tests/fuzz/harness.h"

namespace dt::fuzz {
namespace {

void try_config(const std::filesystem::path& file) {
  bool truth = false;
  std::int64_t count = 0;
  double number = 0;
  std::string text;
  std::vector<std::int64_t> counts;
  std::vector<double> numbers;
  std::vector<std::string> texts;
  const diffusion::ConfigFile config(file.parent_path(), file.filename());
  config.read(
      {{"a", &truth}, {"b", &count}, {"c", &number}, {"d", &text}, {"e", &counts}, {"f", &numbers}, {"g", &texts}});
  config.require_one_of("g", {"x"});
}

void try_manifest(const std::string& text) {
  namespace checkpoint = runtime::checkpoint;
  static_cast<void>(checkpoint::is_sealed(text));
  const std::string again = checkpoint::to_json(checkpoint::parse_manifest(text));
  require(checkpoint::to_json(checkpoint::parse_manifest(again)) == again, "a manifest is read as it was written");
}

void try_tensors(const std::filesystem::path& file) {
  const Weights weights = Weights::open(file);
  for (const std::string& name : weights.names()) {
    const StoredTensor& stored = weights.at(name);
    require(stored.read().sizes() == stored.shape, "a tensor has its stated shape");
  }
}

/// Makes a sound file from lines such as "conv.weight 23", in which each digit is a dimension; "-" is none.
void add_tensors(const std::string& keys, Files& files) {
  nlohmann::json header = nlohmann::json::object();
  std::size_t end = 0;
  std::istringstream lines(keys);
  for (std::string key, digits; lines >> key >> digits;) {
    std::vector<int> shape;
    std::size_t size = 1;
    for (const char digit : digits.substr(0, digits[0] == '-' ? 0 : 4)) {
      size *= shape.emplace_back(digit & 3);
    }
    if (dt::is_utf8(key) && !header.contains(key)) {
      header[key] = {{"dtype", "U8"}, {"shape", shape}, {"data_offsets", {end, end + size}}};
      end += size;
    }
  }
  files["header"] = header.dump();
  files["data"] = std::string(end, '\0');
}

void try_single_file(const std::filesystem::path& path) {
  const examples::SingleFile file(path);
  const examples::FamilySpec* family = &examples::families().at(1);
  accept_or_refuse([&] { family = &file.family(); });
  for (const char* part : {"unet", "transformer", "controlnet", "vae", "text_encoder", "text_encoder_2"}) {
    nlohmann::json config = nlohmann::json::object();
    if (file.holds(part) && family->find(part) != nullptr) {
      accept_or_refuse([&] { file.describe(part, *family, config); });
    }
  }
}

} // namespace

void try_input(std::string_view input) {
  Files files = files_in(input);
  if (files.contains("keys")) {
    add_tensors(files["keys"], files);
  }
  // The header's length is filled in, or hardly any change to the header would get past it.
  if (const auto header = files.find("header"); header != files.end()) {
    const std::uint64_t length = header->second.size();
    files["model.safetensors"] =
        std::string(reinterpret_cast<const char*>(&length), 8) + header->second + files["data"];
    files.erase(header);
  }
  accept_or_refuse([&] {
    if (files.contains("manifest")) {
      try_manifest(files["manifest"]);
    } else if (files.contains("keys")) {
      try_single_file(lay_out(files) / "model.safetensors");
    } else if (files.contains("config.json")) {
      try_config(lay_out(files) / "config.json");
    } else {
      try_tensors(lay_out(files) /
                  (files.contains("all.safetensors.index.json") ? "all.safetensors" : "model.safetensors"));
    }
  });
}

} // namespace dt::fuzz
