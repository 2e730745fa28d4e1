#include "examples/diffusion/files/vocabulary.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/files.h"
#include "base/json.h"
#include "dt/errors.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/tokenizers/tokenizer.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

bool is_t5(const PartSpec& spec) {
  return spec.class_name.starts_with("T5");
}

/// The two kinds share some files' names, so those are told by a token that only one kind has.
SmallFiles files_of_kind(const fs::path& folder, const PartSpec& spec) {
  SmallFiles files = read_tokenizer_files(folder);
  std::erase_if(files, [&](const auto& file) {
    const auto& [name, bytes] = file;
    const auto holds = [&text = bytes](const char* word) { return text.find(word) != std::string::npos; };
    if (name == "spiece.model" || name == "vocab.json" || name == "merges.txt") {
      return is_t5(spec) != (name == "spiece.model");
    }
    return is_t5(spec) ? holds("<|endoftext|>") || holds("CLIPTokenizer") : holds("\"</s>\"") || holds("T5Tokenizer");
  });
  return files;
}

bool has_kind(const fs::path& folder, const PartSpec& spec) {
  HubFiles names;
  if (has_vocabulary(files_in(folder))) {
    for (const auto& [name, bytes] : files_of_kind(folder, spec)) {
      names.push_back(name);
    }
  }
  return has_vocabulary(names);
}

std::vector<fs::path> vocabularies_in(const fs::path& root, const PartSpec& spec) {
  std::vector<fs::path> folders;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(root, ignored)) {
    folders.push_back(entry.path());
  }
  std::ranges::sort(folders);
  std::erase(folders, root / spec.name);
  folders.insert(folders.begin(), {root / spec.name, root});
  std::erase_if(folders, [&](const fs::path& folder) { return !has_kind(folder, spec); });
  return folders;
}

/// The token that pads is a special one, which text is split at. So the other model's must lose that role too.
void set_padding(SmallFiles& files, const std::string& pad) {
  constexpr const char* kOpenClipPad = "!";
  const auto is_stale = [&](const json& token) { return pad != kOpenClipPad && token.at("content") == kOpenClipPad; };
  files.try_emplace("tokenizer_config.json", R"({"tokenizer_class": "CLIPTokenizer", "model_max_length": 77})");
  for (auto& [name, bytes] : files) {
    if (name != "tokenizer_config.json" && name != "special_tokens_map.json" && name != "tokenizer.json") {
      continue;
    }
    const json before = parse_json(bytes);
    json after = before;
    if (name == "tokenizer.json") {
      std::erase_if(after.at("added_tokens").get_ref<json::array_t&>(), is_stale);
    } else if (json& token = after["pad_token"]; (token.is_object() ? token["content"] : token) != pad) {
      token = pad;
    }
    if (after.contains("added_tokens_decoder")) {
      std::erase_if(after["added_tokens_decoder"].get_ref<json::object_t&>(),
                    [&](const auto& entry) { return is_stale(entry.second); });
    }
    if (after != before) {
      bytes = after.dump(2);
    }
  }
}

/// A T5 or CLIP for another language may have a table of the same size, so the published one is known by its ids.
bool suits(const diffusion::Tokenizer& tokenizer, const PartSpec& spec, std::int64_t rows) {
  constexpr std::int64_t kPaddedRows = 128;
  constexpr std::int64_t kFewestPublished = 32'000;
  const std::vector<std::int64_t> published = is_t5(spec) ? std::vector<std::int64_t>{3, 9, 1202, 13, 1}
                                                          : std::vector<std::int64_t>{49406, 320, 1125, 539, 49407};
  return tokenizer.vocab_size() <= rows && rows - tokenizer.vocab_size() < kPaddedRows &&
         (rows < kFewestPublished || tokenizer.encode("a photo of", std::ssize(published)) == published);
}

} // namespace

SmallFiles read_tokenizer_files(const fs::path& folder) {
  SmallFiles files;
  for (const std::string& name : files_in(folder)) {
    if (is_tokenizer_file(name)) {
      files[name] = read_file(folder / name);
    }
  }
  return files;
}

SmallFiles borrow_tokenizer_files(const fs::path& folder, const PartSpec& spec) {
  SmallFiles files = files_of_kind(folder, spec);
  try {
    if (!is_t5(spec)) {
      set_padding(files, spec.pad_token);
    }
  } catch (const json::exception& error) {
    throw InputError(folder.string() + " has a damaged tokenizer file (" + error.what() + "). Fetch it again.");
  }
  return files;
}

std::unique_ptr<diffusion::Tokenizer> open_tokenizer_files(const SmallFiles& files, const fs::path& folder,
                                                           const PartSpec& spec,
                                                           const std::vector<std::string>& added) {
  const auto open = [&](const fs::path& place) {
    return is_t5(spec) ? diffusion::open_t5_tokenizer(place) : diffusion::open_clip_tokenizer(place, added);
  };
  if (auto opened = read_tokenizer_files(folder) == files ? open(folder) : nullptr;
      opened && read_tokenizer_files(folder) == files) {
    return opened;
  }
  // The files were borrowed, or the folder has changed since they were read.
  const fs::path copy = partial_name(fs::temp_directory_path() / "dt-tokenizer");
  const auto discard = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove_all(copy, ignored);
  });
  for (const auto& [name, bytes] : files) {
    write_file(copy / name, bytes);
  }
  try {
    return open(copy);
  } catch (const InputError& error) {
    std::string message = error.what();
    const std::size_t place = message.find(copy.string());
    throw InputError(place == std::string::npos ? message : message.replace(place, copy.native().size(), folder));
  }
}

std::optional<fs::path> find_vocabulary(const fs::path& root, const PartSpec& spec) {
  const std::vector<fs::path> folders = vocabularies_in(root, spec);
  return folders.empty() ? std::nullopt : std::optional(folders.front());
}

std::optional<fs::path> find_cached_vocabulary(const HubOptions& hub, const std::string& home, const PartSpec& spec,
                                               std::int64_t rows) {
  for (const fs::path& snapshot : cached_models(hub, home)) {
    if (auto folder = find_vocabulary(snapshot, spec)) {
      return folder;
    }
  }
  for (const fs::path& snapshot : cached_models(hub)) {
    try {
      for (const fs::path& folder : vocabularies_in(snapshot, spec)) {
        if (suits(*open_tokenizer_files(borrow_tokenizer_files(folder, spec), folder, spec), spec, rows)) {
          return folder;
        }
      }
    } catch (const InputError&) { // NOLINT(bugprone-empty-catch): most cached models have other tokenizers.
    }
  }
  return std::nullopt;
}

std::vector<std::string> vocabulary_files(const PartSpec& spec) {
  return is_t5(spec) ? std::vector<std::string>{"spiece.model"} : std::vector<std::string>{"vocab.json", "merges.txt"};
}

} // namespace dt::examples
