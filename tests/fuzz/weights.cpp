// An input is a folder of a model or a checkpoint. It reaches the safetensors header, the index of shards, a model's
// config, and a checkpoint's manifest.

#include "dt/weights.h"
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
  const diffusion::ConfigFile config(file);
  config.read({{"a", &truth}, {"b", &count}, {"c", &number}, {"d", &text}, {"e", &counts}, {"f", &numbers}, {"g", &texts}});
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

} // namespace

void try_input(std::string_view input) {
  Files files = files_in(input);
  // The header's length is filled in, or hardly any change to the header would get past it.
  if (const auto header = files.find("header"); header != files.end()) {
    const std::uint64_t length = header->second.size();
    files["model.safetensors"] = std::string(reinterpret_cast<const char*>(&length), 8) + header->second + files["data"];
    files.erase(header);
  }
  accept_or_refuse([&] {
    if (files.contains("manifest")) {
      try_manifest(files["manifest"]);
    } else if (files.contains("config.json")) {
      try_config(lay_out(files) / "config.json");
    } else {
      try_tensors(lay_out(files) / (files.contains("all.safetensors.index.json") ? "all.safetensors" : "model.safetensors"));
    }
  });
}

} // namespace dt::fuzz
