#include "examples/diffusion/files/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>

#include "base/files.h"
#include "base/text.h"
#include "dt/errors.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool cut(std::string& text, std::string_view piece) {
  const std::size_t start = text.find(piece);
  if (start != std::string::npos) {
    text.erase(start, piece.size());
  }
  return start != std::string::npos;
}

/// Cuts "-00001-of-00003" out of a name, and gives the 3. Gives 0 for a name that is not a shard's.
int cut_shard_number(std::string& name) {
  constexpr std::size_t kDigits = 5;
  const std::size_t middle = name.find("-of-");
  int count = 0;
  if (middle != std::string::npos && middle > kDigits && middle + 4 + kDigits <= name.size()) {
    std::from_chars(name.data() + middle + 4, name.data() + middle + 4 + kDigits, count);
    name.erase(middle - kDigits - 1, 2 * kDigits + 5);
  }
  return count;
}

/// Holds the files of one variant.
struct Found {
  std::string whole;
  std::string index;
  HubFiles shards;
  int shard_count = 0;
};

} // namespace

PartKind kind_of(const std::string& part) {
  if (part == "scheduler") {
    return PartKind::Scheduler;
  }
  return part.starts_with("tokenizer") ? PartKind::Tokenizer : PartKind::Model;
}

const char* config_name(const std::string& part) {
  return part == "scheduler" ? "scheduler_config.json" : "config.json";
}

const char* stem_of(const std::string& part) {
  return part.starts_with("text_encoder") ? diffusion::kTransformersStem : diffusion::kDiffusersStem;
}

HubFiles files_in(const fs::path& folder) {
  HubFiles names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (is_file(entry.path())) {
      names.push_back(entry.path().filename());
    }
  }
  std::ranges::sort(names);
  return names;
}

HubFiles files_in(const HubFiles& listing, const std::string& folder) {
  HubFiles names;
  for (const std::string& name : listing) {
    if (const fs::path path = name; path.parent_path() == folder) {
      names.push_back(path.filename());
    }
  }
  return names;
}

bool is_pickle(const fs::path& file) {
  return is_among(lower_case(file.extension().string()), {".bin", ".ckpt", ".pt", ".pth", ".pkl"});
}

void refuse_pickle(const fs::path& file) {
  if (is_pickle(file)) {
    throw InputError(file.string() +
                     " holds pickled weights, which dt does not read, since a pickle can run any code. Fetch the "
                     "model's .safetensors file; or, if you trust this one, load it in Python with diffusers' "
                     "from_single_file and write it with save_pretrained.");
  }
}

std::optional<WeightFiles> find_weights(const HubFiles& names, const std::string& part, const std::string& variant) {
  const std::string stem = stem_of(part);
  std::map<std::string, Found> variants;
  for (const std::string& name : names) {
    std::string rest = name.starts_with(stem) ? name.substr(stem.size()) : "";
    const bool index = rest.ends_with(".json") && cut(rest, ".index") && cut(rest, ".json");
    if ((!index && !rest.ends_with(".safetensors")) || !cut(rest, ".safetensors")) {
      continue;
    }
    const int shard_count = cut_shard_number(rest);
    if (!rest.empty() && rest[0] != '.') {
      continue;
    }
    Found& found = variants[rest.empty() ? rest : rest.substr(1)];
    if (shard_count > 0) {
      found.shards.push_back(name);
      found.shard_count = shard_count;
    } else {
      (index ? found.index : found.whole) = name;
    }
  }
  if (variants.empty()) {
    return std::nullopt;
  }
  std::optional<WeightFiles> best;
  for (const std::string& word : {variant, std::string(), std::string("fp32"), std::string("bf16"), std::string("fp16"),
                                  variants.begin()->first}) {
    const auto entry = variants.find(word);
    if (entry == variants.end()) {
      continue;
    }
    const Found& found = entry->second;
    WeightFiles files{word, {found.whole}, true};
    if (found.whole.empty()) {
      files.names = found.shards;
      files.complete = !found.index.empty() && found.shard_count > 0 && std::ssize(found.shards) >= found.shard_count;
      if (!found.index.empty()) {
        files.names.push_back(found.index);
      }
    }
    // Downloads of one variant often bring the other's index along. An index alone stands only if nothing else does.
    if (!found.whole.empty() || !found.shards.empty()) {
      return files;
    }
    best = best.value_or(files);
  }
  return best;
}

Weights open_files(const fs::path& folder, const std::string& part, const std::string& variant) {
  const HubFiles names = files_in(folder);
  const std::optional<WeightFiles> files = find_weights(names, part, variant);
  if (files && (files->complete || files->names.back().ends_with(".json"))) {
    return Weights::open(folder / files->names.back());
  }
  const std::string missing = fmt::format("{} has no {}{}{}.safetensors, whole or in shards with an index",
                                          folder.string(), stem_of(part), variant.empty() ? "" : ".", variant);
  if (const auto pickle = std::ranges::find_if(names, is_pickle); pickle != names.end()) {
    throw InputError(
        fmt::format("{}, only pickled weights ({}), which dt does not read. Fetch the safetensors files, or load the "
                    "model in Python and write them with save_pretrained.",
                    missing, *pickle));
  }
  throw InputError(missing + ". Fetch the model's weights into that folder.");
}

Weights open_folder(const fs::path& folder, const std::string& part, const std::string& variant,
                    const diffusion::Model& model) {
  return diffusion::select_parameters(open_files(folder, part, variant), model.parameter_shapes(),
                                      model.file_format().alias, folder);
}

bool is_tokenizer_file(const std::string& name) {
  return is_among(name, {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                         "vocab.json", "merges.txt", "spiece.model"});
}

bool has_vocabulary(const HubFiles& names) {
  const auto has = [&](const char* name) { return std::ranges::find(names, name) != names.end(); };
  return has("tokenizer.json") || has("spiece.model") || (has("vocab.json") && has("merges.txt"));
}

} // namespace dt::examples
