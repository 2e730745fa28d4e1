#include "examples/diffusion/tokenizers/settings.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/files.h"
#include "base/json.h"
#include "dt/errors.h"
#include "examples/diffusion/tokenizers/files.h"

namespace dt::diffusion::text {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::array kRoles = {"bos_token", "eos_token", "unk_token", "sep_token",
                               "pad_token", "cls_token", "mask_token"};

/// This collects what the files have said so far.
struct Findings {
  Settings settings;
  std::map<std::int64_t, AddedToken> numbered;
  std::vector<AddedToken> unnamed;
  /// tokenizer_config.json lists the added tokens, so that the older files are not read.
  bool complete = false;
};

/// A token is a string, or an object with its flags.
AddedToken parse_token(const json& token) {
  if (token.is_string()) {
    return {.content = token.get<std::string>()};
  }
  return {.content = token.at("content").get<std::string>(),
          .normalized = token.value("normalized", !token.value("special", false)),
          .single_word = token.value("single_word", false)};
}

std::int64_t parse_id(const json& id, const fs::path& path) {
  if (!id.is_number_unsigned() || id > INT32_MAX) {
    reject(path, "gives an added token an impossible id");
  }
  return id.get<std::int64_t>();
}

bool has(const json& object, const char* key) {
  return object.contains(key) && !object.at(key).is_null();
}

void read_special_tokens(const json& object, Findings& findings) {
  for (const char* role : kRoles) {
    if (has(object, role)) {
      findings.settings.special[role] = parse_token(object.at(role));
    }
  }
  for (const char* list : {"additional_special_tokens", "extra_special_tokens"}) {
    if (has(object, list)) {
      for (const json& token : object.at(list)) {
        findings.unnamed.push_back(parse_token(token));
      }
    }
  }
}

void read_config(const fs::path& path, const json& config, const std::string& class_name, Findings& findings) {
  const auto require = [&](const char* key, const std::vector<json>& supported) {
    if (has(config, key) && std::ranges::find(supported, config.at(key)) == supported.end()) {
      throw InputError(path.string() + ": \"" + key + "\" is " + config.at(key).dump() + ", but only " +
                       supported.front().dump() + " is supported here.");
    }
  };
  require("tokenizer_class", {class_name, class_name + "Fast"});
  require("padding_side", {"right"});
  require("truncation_side", {"right"});
  require("split_special_tokens", {false});

  constexpr int kMaxExtraIds = 100'000;
  const json extra_ids = config.value("extra_ids", json(findings.settings.extra_ids));
  if (!extra_ids.is_number() || extra_ids.get<double>() < 0 || extra_ids.get<double>() > kMaxExtraIds) {
    reject(path, "has an impossible \"extra_ids\"");
  }
  findings.settings.extra_ids = extra_ids.get<int>();
  read_special_tokens(config, findings);
  findings.complete = has(config, "added_tokens_decoder");
  if (findings.complete) {
    for (const auto& [id, token] : config.at("added_tokens_decoder").items()) {
      findings.numbered[parse_id(parse_json(id), path)] = parse_token(token);
    }
  }
}

bool holds(const std::vector<AddedToken>& tokens, const std::string& content) {
  return std::ranges::find(tokens, content, &AddedToken::content) != tokens.end();
}

/// Of a token that has several roles, the last different description holds.
std::vector<AddedToken> special_tokens(const Findings& findings) {
  std::vector<AddedToken> described;
  for (const char* role : kRoles) {
    const auto token = findings.settings.special.find(role);
    if (token != findings.settings.special.end() && std::ranges::find(described, token->second) == described.end()) {
      described.push_back(token->second);
    }
  }
  std::vector<AddedToken> tokens = described;
  for (AddedToken& token : tokens) {
    token = *std::find_if(described.rbegin(), described.rend(),
                          [&](const AddedToken& other) { return other.content == token.content; });
  }
  tokens.insert(tokens.end(), findings.unnamed.begin(), findings.unnamed.end());
  return tokens;
}

} // namespace

Settings read_settings(const fs::path& folder, const std::string& class_name,
                       std::map<std::string, AddedToken> defaults) {
  Findings findings = {.settings = {.special = std::move(defaults)}};
  const auto read_if_needed = [&](const char* name, const std::function<void(const json&)>& read) {
    if (!findings.complete && dt::is_file(folder / name)) {
      read_json(folder / name, read);
    }
  };
  read_if_needed("tokenizer_config.json", [&](const json& config) {
    read_config(folder / "tokenizer_config.json", config, class_name, findings);
  });
  read_if_needed("special_tokens_map.json", [&](const json& map) { read_special_tokens(map, findings); });

  const std::vector<AddedToken> special = special_tokens(findings);

  read_if_needed("added_tokens.json", [&](const json& ids) {
    for (const auto& [content, id] : ids.items()) {
      findings.numbered[parse_id(id, folder / "added_tokens.json")] = {.content = content,
                                                                       .normalized = !holds(special, content)};
    }
  });
  read_if_needed("tokenizer.json", [&](const json& tokenizer) {
    for (const json& token : tokenizer.at("added_tokens")) {
      findings.numbered[parse_id(token.at("id"), folder / "tokenizer.json")] = parse_token(token);
    }
  });

  std::vector<AddedToken>& added = findings.settings.added;
  for (const auto& [id, token] : findings.numbered) {
    added.push_back(token);
  }
  for (const AddedToken& token : special) {
    if (!holds(added, token.content)) {
      added.push_back(token);
    }
  }
  return std::move(findings.settings);
}

} // namespace dt::diffusion::text
