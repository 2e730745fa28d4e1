#include "examples/diffusion/files/locate.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/environment.h"
#include "base/files.h"
#include "dt/errors.h"
#include "examples/diffusion/files/layout.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "model_index.json";

bool contains(const HubFiles& names, const std::string& name) {
  return std::ranges::find(names, name) != names.end();
}

/// Holds what to take of a listing, and whether that is all that will be needed.
struct Selection {
  HubFiles files;
  bool complete = true;
  bool has_variant = false;
  bool has_weights = false;
  /// Every published tokenizer has a config, and would work without it, but with another pad token.
  bool has_tokenizer_configs = true;
  /// Stands where a part's safetensors files should.
  fs::path only_pickle;

  void add(const HubFiles& listing, const std::string& folder, const std::string& part, const ModelName& named,
           bool weights) {
    const HubFiles names = files_in(listing, folder);
    const auto take = [&](const std::string& name) { files.push_back(fs::path(folder) / name); };
    if (kind_of(part) == PartKind::Tokenizer) {
      for (const std::string& name : names) {
        if (is_tokenizer_file(name)) {
          take(name);
        }
      }
      complete = complete && (has_vocabulary(names) || !named.weights);
      has_tokenizer_configs = has_tokenizer_configs && (contains(names, "tokenizer_config.json") || !named.weights);
      return;
    }
    if (contains(names, config_name(part))) {
      take(config_name(part));
    } else {
      complete = false;
    }
    if (kind_of(part) != PartKind::Model || !weights) {
      return;
    }
    const std::optional<WeightFiles> found = find_weights(names, part, named.variant);
    for (const std::string& name : found ? found->names : HubFiles()) {
      if (named.weights || name.ends_with(".json")) {
        take(name);
      }
    }
    if (named.weights) {
      complete = complete && found && found->complete;
      has_weights = true;
      has_variant = has_variant || (found && found->variant == named.variant);
      if (const auto pickle = std::ranges::find_if(names, is_pickle); !found && pickle != names.end()) {
        only_pickle = fs::path(named.text) / folder / *pickle;
      }
    }
  }
};

using Select = std::function<Selection(const HubFiles&)>;

fs::path fetch(const ModelName& named, const std::string& id, const HubOptions& hub, const Select& select,
               bool needs_variant) {
  const auto choose = [&](const HubFiles& listing) {
    Selection selection = select(listing);
    refuse_pickle(selection.only_pickle); // Before the other parts' gigabytes are downloaded.
    return std::move(selection.files);
  };
  const auto is_usable = [&](const Selection& held) {
    return held.complete && !held.files.empty() &&
           (!needs_variant || named.variant.empty() || !held.has_weights || held.has_variant);
  };
  const auto suffices = [&](const fs::path& snapshot) {
    const Selection held = select(files_under(snapshot));
    return is_usable(held) && held.has_tokenizer_configs;
  };
  // Weights show what is missing from them, and any variant will do. Only the listing tells of the other files.
  const auto matches = [&](const fs::path& snapshot, const HubFiles& listed) {
    return is_usable(select(files_under(snapshot))) &&
           std::ranges::all_of(select(listed).files, [&](const std::string& name) {
             return name.find(".safetensors") != std::string::npos || is_file(snapshot / name);
           });
  };
  return hub_snapshot({.id = id,
                       .flag = named.flag,
                       .choose = choose,
                       .suffices = suffices,
                       .matches = matches,
                       .remedy = named.remedy},
                      hub);
}

/// Holds a repository, and perhaps a file in it.
struct Address {
  std::string id;
  std::string revision;
  std::string file;
};

std::optional<Address> parse_address(std::string_view text) {
  bool web = false;
  for (const std::string_view site : {"https://huggingface.co/", "https://hf.co/"}) {
    if (text.starts_with(site)) {
      text = text.substr(site.size(), text.find('?') - site.size());
      web = true;
    }
  }
  const auto next = [&] {
    const std::string_view word = text.substr(0, text.find('/'));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    return std::string(word);
  };
  Address address{.id = next()};
  if (!text.empty()) {
    address.id += "/" + next();
  }
  if (web && !text.empty()) {
    next(); // This word is "blob", "resolve" or "tree".
    address.revision = next();
  }
  address.file = text;
  const bool names_weights = address.file.ends_with(".safetensors") || is_pickle(address.file);
  // "models/x.safetensors" and "x.ckpt" are mistyped paths, whatever else they could be.
  if (!is_hub_id(address.id) || address.id.ends_with(".safetensors") || is_pickle(address.id) ||
      (!address.file.empty() && !names_weights)) {
    return std::nullopt;
  }
  return address;
}

fs::path fetch_file(const ModelName& named, const Address& address, const HubOptions& hub) {
  refuse_pickle(address.file);
  const auto choose = [&](const HubFiles& listing) {
    if (!contains(listing, address.file)) {
      throw InputError(fmt::format("{}: the repository {} has no file {}.", named.flag, address.id, address.file));
    }
    if (!named.weights) {
      throw InputError(
          fmt::format("{}: a dry run downloads no weights, and only its header describes {}. Download it "
                      "first, or name the model's repository in diffusers' format.",
                      named.flag, address.file));
    }
    // A config beside the file may tell what the model predicts.
    const std::string config = fs::path(address.file).replace_extension(".yaml");
    return contains(listing, config) ? HubFiles{address.file, config} : HubFiles{address.file};
  };
  const auto suffices = [&](const fs::path& snapshot) { return is_file(snapshot / address.file); };
  return hub_snapshot(
             {.id = address.id, .flag = named.flag, .choose = choose, .suffices = suffices, .needs_listing = false},
             hub) /
         address.file;
}

fs::path locate(const ModelName& named, const Select& select, bool needs_variant) {
  fs::path path = expand_home(named.text);
  if (std::error_code ignored; fs::exists(path, ignored)) {
    return path;
  }
  const std::optional<Address> address = parse_address(named.text);
  if (!address) {
    throw InputError(fmt::format("{}: there is no folder or file \"{}\", and that is not a Hub id such as owner/name.",
                                 named.flag, named.text));
  }
  HubOptions hub = named.hub;
  if (!address->revision.empty()) {
    hub.revision = address->revision;
  }
  return address->file.empty() ? fetch(named, address->id, hub, select, needs_variant)
                               : fetch_file(named, *address, hub);
}

/// Says whether the part lies in a folder of its name, as in a pipeline.
bool in_own_folder(const HubFiles& top, const HubFiles& inner, const std::string& part) {
  return !inner.empty() && !(kind_of(part) == PartKind::Tokenizer ? has_vocabulary(top) : contains(top, "config.json"));
}

} // namespace

fs::path locate_pipeline(const ModelName& named, const WantedParts& wanted) {
  const auto select = [&](const HubFiles& listing) {
    Selection selection;
    if (contains(listing, kIndex)) {
      selection.files.emplace_back(kIndex);
    }
    // Where the family is not known, the listing tells which of all families' parts there should be.
    const FamilySpec* likely =
        family_by_parts([&](const std::string& part) { return !files_in(listing, part).empty(); });
    for (const std::string& part : wanted.parts) {
      if (wanted.family_known || (likely != nullptr ? *likely : families().back()).find(part) != nullptr) {
        selection.add(listing, part, part, named, /*weights=*/true);
      }
    }
    for (const std::string& part : wanted.configs) {
      selection.add(listing, part, part, named, /*weights=*/false);
    }
    return selection;
  };
  return locate(named, select, /*needs_variant=*/!wanted.family_known);
}

fs::path locate_part(const ModelName& named, const std::string& part) {
  const auto select = [&](const HubFiles& listing) {
    Selection selection;
    selection.add(listing, in_own_folder(files_in(listing, ""), files_in(listing, part), part) ? part : "", part, named,
                  /*weights=*/true);
    return selection;
  };
  const fs::path path = locate(named, select, /*needs_variant=*/false);
  return in_own_folder(files_in(path), files_in(path / part), part) ? path / part : path;
}

} // namespace dt::examples
