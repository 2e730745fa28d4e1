#include "examples/services/upload.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/files.h"
#include "base/text.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

/// Tells a card that may be written anew from a README of the user's.
constexpr std::string_view kSignature = "<!-- Written by dt. Delete this line to keep your changes. -->";

std::string last_part(const fs::path& path) {
  const fs::path whole = fs::absolute(path).lexically_normal();
  return (whole.has_filename() ? whole : whole.parent_path()).filename();
}

/// JSON's strings are YAML's too.
std::string as_yaml(const std::string& text) {
  return json(printable(text)).dump(-1, ' ', false, json::error_handler_t::replace);
}

std::string as_shell_word(const std::string& text) {
  const auto is_plain = [](char letter) {
    return is_word_letter(letter) || std::string_view("-./").find(letter) != std::string_view::npos;
  };
  return !text.empty() && std::ranges::all_of(text, is_plain) ? text : shell_quoted(text);
}

std::string usage(const std::vector<std::string>& result, const ModelCard& card, const std::string& id,
                  const std::string& base) {
  const auto has = [&](const std::string& name) { return std::ranges::count(result, name) > 0; };
  if (has("model_index.json")) {
    return fmt::format(
        "from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained(\"{}\")\n", id);
  }
  if (has("pytorch_lora_weights.safetensors")) {
    return fmt::format(
        "from diffusers import DiffusionPipeline\n\npipeline = DiffusionPipeline.from_pretrained({})\n"
        "pipeline.load_lora_weights(\"{}\", weight_name=\"pytorch_lora_weights.safetensors\")\n",
        base.empty() ? "base_model" : '"' + base + '"', id);
  }
  std::string variant;
  for (const char* type : {"fp16", "bf16"}) {
    if (has(fmt::format("diffusion_pytorch_model.{}.safetensors", type))) {
      variant = fmt::format(R"(, variant="{}")", type);
    }
  }
  return fmt::format("from diffusers import {0}\n\ncontrolnet = {0}.from_pretrained(\"{1}\"{2})\n",
                     card.controlnet_class, id, variant);
}

std::string card_text(const fs::path& folder, const std::vector<std::string>& result, const ModelCard& card,
                      const std::string& id, const std::vector<ValidationImage>& images) {
  const bool on_hub = card.base_is_on_hub;
  std::string head = "library_name: diffusers\n";
  if (on_hub) {
    head += "base_model: " + as_yaml(card.base_model) + "\n";
  }
  if (!card.instance_prompt.empty()) {
    head += "instance_prompt: " + as_yaml(card.instance_prompt) + "\n";
  }
  head += "tags:\n- text-to-image\n- diffusers\n";
  for (const std::string& tag : card.tags) {
    head += "- " + as_yaml(tag) + "\n";
  }
  std::string gallery;
  for (const auto& [file, prompt] : images) {
    const std::string link = file.lexically_relative(folder);
    head += fmt::format("{}- text: {}\n  output:\n    url: {}\n", gallery.empty() ? "widget:\n" : "", as_yaml(prompt),
                        as_yaml(link));
    gallery += fmt::format("\nPrompt: {}\n\n![]({})\n", as_markdown(prompt), link);
  }
  std::string text = fmt::format("---\n{}---\n\n{}\n\n# {}\n\n{} weights", head, kSignature, as_markdown(id),
                                 card.kind.empty() ? "Trained" : as_markdown(card.kind));
  if (!card.base_model.empty()) {
    text += " for " + as_markdown(on_hub ? card.base_model : last_part(card.base_model)) + ", whose licence applies";
  }
  text += ".\n";
  if (!card.instance_prompt.empty()) {
    text += "\nThey were trained with the prompt: " + as_markdown(card.instance_prompt) + "\n";
  }
  text += "\n## Use\n\n```python\n" + usage(result, card, id, on_hub ? card.base_model : "") + "```\n";
  return gallery.empty() ? text : text + "\n## Validation images\n" + gallery;
}

/// Gives the folder's name, as far as a repository's may have its letters.
std::string id_from(const fs::path& folder) {
  std::string id;
  for (const char letter : last_part(folder)) {
    if (is_word_letter(letter)) {
      id += letter;
    } else if (!id.empty() && id.back() != '-' && id.back() != '.') {
      id += letter == '.' ? '.' : '-';
    }
  }
  id.erase(id.find_last_not_of("-.") + 1);
  return is_hub_id(id) ? id : "trained-model";
}

/// Gives patterns for what an earlier upload may have left that would be loaded in place of the result, or beside it.
std::set<std::string> replaced_by(const std::vector<std::string>& result) {
  std::set<std::string> patterns;
  for (const std::string& file : result) {
    if (const std::size_t slash = file.find('/'); slash != std::string::npos) {
      patterns.insert(file.substr(0, slash) + "/*");
    } else if (file.starts_with("diffusion_pytorch_model") || file.starts_with("pytorch_lora_weights")) {
      // A name from --output_name may start like another of the user's files, so it replaces only itself.
      const std::string stem = file.substr(0, file.find_first_of(".-"));
      patterns.insert({stem + "*.safetensors*", stem + "*.bin"});
    }
    if (file.ends_with(".safetensors")) {
      patterns.insert({"learned_embeds*.safetensors*", "single_file*.safetensors*"});
    }
  }
  return patterns;
}

void require_online() {
  if (hub_is_offline()) {
    throw ServiceError("HF_HUB_OFFLINE is set");
  }
}

} // namespace

std::string as_markdown(const std::string& text) {
  // Every flavour of Markdown reads a character reference as that character and nothing more.
  std::string escaped;
  for (const char letter : printable(text)) {
    const bool special = std::string_view("\\`*_{}[]()<>#|!~&$@:").find(letter) != std::string_view::npos;
    escaped += special ? fmt::format("&#{};", static_cast<int>(letter)) : std::string(1, letter);
  }
  return escaped;
}

bool is_written_card(const fs::path& file) {
  return is_file(file) && read_file(file).find(kSignature) != std::string::npos;
}

Upload::Upload(const ServiceOptions& options, fs::path folder, Say say)
    : card_(options.card),
      id_(options.hub_model_id.empty() ? id_from(folder) : options.hub_model_id),
      public_(options.hub_public),
      token_(options.hub_token),
      folder_(std::move(folder)),
      say_(std::move(say)) {
  // This is settled at the start, since a local folder that has moved by the end would pass for a Hub id.
  card_.base_is_on_hub = is_hub_id(card_.base_model) && !is_folder(card_.base_model) && !is_file(card_.base_model);
  try {
    require_online();
    creating_ = std::make_unique<Helper>(
        "huggingface_hub",
        json{{"command", "create"}, {"id", id_}, {"public", public_}, {"token", token_}, {"signature", kSignature}});
  } catch (const std::exception& error) {
    warn(error.what());
  }
}

void Upload::warn(const std::string& cause) {
  creating_.reset();
  say_(fmt::format("note: --push_to_hub cannot use {} now: {}. Training goes on, and the upload is tried at the end.",
                   id_, cause));
}

void Upload::learn(const json& reply) {
  if (reply.contains("refusal")) {
    repository_ = Repository::Refused;
    throw ServiceError(printable(reply.value("refusal", "")));
  }
  id_ = reply.value("id", id_);
  repository_ = reply.value("keeps_readme", false) ? Repository::ReadyWithOwnReadme : Repository::Ready;
}

// `hf upload --private` writes to a repository that exists even if it is public. So unless dt has seen the repository,
// the upload follows a command that fails if there is one.
std::string Upload::advice(const std::vector<std::string>& files, const std::set<std::string>& replaces) const {
  const std::string id = repository_ == Repository::Refused ? "NEW_NAME" : id_;
  const char* visibility = public_ ? "" : " --private";
  std::string upload = fmt::format("hf upload {} {} .{}", id, as_shell_word(fs::absolute(folder_)), visibility);
  for (const std::string& file : files) {
    if (file != "README.md" || repository_ != Repository::ReadyWithOwnReadme) {
      upload += " --include " + as_shell_word(file);
    }
  }
  if (repository_ == Repository::Unknown || repository_ == Repository::Refused) {
    return fmt::format("To upload it later, under a name that is still free, run: hf repos create {}{} && {}", id,
                       visibility, upload);
  }
  for (const std::string& pattern : replaces) {
    upload += " --delete " + as_shell_word(pattern);
  }
  return "To upload it later, run: " + upload;
}

void Upload::poll() {
  if (!creating_) {
    return;
  }
  try {
    if (const json reply = creating_->poll(); !reply.is_null()) {
      learn(reply);
      creating_.reset();
    } else if (std::chrono::steady_clock::now() - started_ > service_timeout()) {
      warn("the Hub does not answer");
    }
  } catch (const std::exception& error) {
    warn(error.what());
  }
}

bool Upload::finish(std::vector<std::string> result, const std::vector<ValidationImage>& images,
                    const std::string& hindrance) {
  poll();
  creating_.reset();
  const std::set<std::string> replaces = replaced_by(result);
  for (const ValidationImage& image : images) {
    result.push_back(image.file.lexically_relative(folder_));
  }
  const fs::path card = folder_ / "README.md";
  const bool has_card = !is_file(card) || is_written_card(card);
  if (has_card) {
    result.push_back(card.filename());
  } else {
    say_(fmt::format("note: {} is not this run's, so it is neither replaced nor uploaded.", card.string()));
  }
  const auto write_card = [&] {
    if (has_card) {
      write_file(card, card_text(folder_, result, card_, id_, images));
    }
  };
  try {
    write_card();
    if (!hindrance.empty()) {
      throw ServiceError(hindrance);
    }
    require_online();
    say_("Uploading the result to " + id_);
    Helper helper("huggingface_hub",
                  {{"command", "upload"},
                   {"id", id_},
                   {"public", public_},
                   {"token", token_},
                   {"folder", fs::absolute(folder_).string()},
                   {"files", result},
                   {"replaces", replaces},
                   {"signature", kSignature}},
                  /*shows_progress=*/true);
    // Only the Hub knows the account that a bare name belongs to, and the card should say it.
    learn(helper.wait(service_timeout()));
    if (repository_ == Repository::ReadyWithOwnReadme) {
      say_(fmt::format("note: {} has a README.md of its own, which stays.", id_));
    }
    write_card();
    helper.close_input();
    const json done = helper.wait_for_transfer();
    if (const auto removed = done.value("removed", HubFiles()); !removed.empty()) {
      say_(printable(fmt::format("note: the result replaces these files of {}, which stay in its history: {}.", id_,
                                 fmt::join(removed, ", "))));
    }
    say_("Uploaded the result to " + printable(done.value("address", id_)));
    return true;
  } catch (const std::exception& error) {
    say_(
        fmt::format("note: the result is saved, but was not uploaded: {}. {}", error.what(), advice(result, replaces)));
    return false;
  }
}

} // namespace dt::examples
