#include "examples/train_dreambooth/learner.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "dt/errors.h"
#include "examples/support/random.h"

namespace dt::examples {
namespace {

/// Gives the ids of `word`, without the start and end tokens.
std::vector<std::int64_t> ids_of(const diffusion::Tokenizer& tokenizer, const std::string& word) {
  const std::vector<std::int64_t> ids = tokenizer.encode(word, tokenizer.count(word));
  if (ids.size() <= 2) {
    Flags::refuse("initializer_token", R"(is blank. Give the word that is nearest to the new token, such as "dog".)");
  }
  return {ids.begin() + 1, ids.end() - 1};
}

} // namespace

Learner::Learner(const RunContext& run, DreamBoothOptions& options, Pipeline& pipeline)
    : run_(run),
      options_(options),
      family_(pipeline.family()),
      earlier_(read_earlier_lora(run, family_, options)),
      label_{.title = run.options.output_name.empty()
                          ? std::filesystem::weakly_canonical(run.options.training.output_dir).filename().string()
                          : run.options.output_name,
             .resolution = run.options.resolution} {
  const bool own_targets = options.lora && !options.lora->targets.empty();
  members_.push_back({.base = family_.denoiser});
  adapt(members_.back(), own_targets ? options.lora->targets : run_.source.family().lora_targets, own_targets);
  for (const diffusion::LoraLayer& layer : earlier_.frozen) {
    Weights& weights = members_.back().base.weights;
    weights.set(layer.path + ".weight", diffusion::merged(weights.at(layer.path + ".weight"), layer));
  }
  for (TextEncoder& encoder : pipeline.family().text_encoders) {
    members_.push_back({.base = encoder.part, .encoder = &encoder});
    if (encoder.clip && options.text.encoder) {
      adapt(members_.back(), {"q_proj", "k_proj", "v_proj", "out_proj"});
      pipeline.keep_clip_running();
    }
    if (encoder.clip && !options.text.tokens.empty()) {
      add_tokens(members_.back(), encoder);
      pipeline.keep_clip_running();
    }
  }
}

void Learner::adapt(Member& member, std::vector<std::string> targets, bool chosen) {
  member.whole = !options_.lora;
  // An earlier LoRA's layers take the place of the usual ones, and join those that the user chose.
  const std::vector<diffusion::LoraLayer>& layers = earlier_.trained[member.base.name];
  targets.resize(chosen || layers.empty() ? targets.size() : 0);
  std::ranges::transform(layers, std::back_inserter(targets), &diffusion::LoraLayer::path);
  if (options_.lora) {
    diffusion::LoraOptions lora = *options_.lora;
    lora.targets = std::move(targets);
    member.lora.emplace(member.base.model, lora);
  }
}

void Learner::add_tokens(Member& member, TextEncoder& encoder) const {
  std::vector<std::vector<std::int64_t>> initializers;
  for (const AddedToken& added : options_.text.tokens) {
    initializers.push_back(ids_of(*encoder.tokenizer, added.initializer));
  }
  member.tokens.emplace(*encoder.clip, encoder.tokenizer->vocab_size(), std::ssize(initializers));
  member.initial_tokens = member.tokens->initial_weights(member.base.weights, initializers);
  encoder.tokenizer = run_.source.open_tokenizer(encoder.tokenizer_name, token_names());
  run_.source.verify(); // A token that is refused has left a stand-in for the tokenizer.
}

std::vector<std::string> Learner::token_names() const {
  std::vector<std::string> names;
  for (const AddedToken& added : options_.text.tokens) {
    names.push_back(added.token);
  }
  return names;
}

Optimizer Learner::start(const OptimizerOptions& settings, const MemoryChoices& fit) {
  ParameterGroup denoiser{.options = settings};
  ParameterGroup text{.options = settings};
  text.options.lr = options_.text.lr.value_or(settings.lr);
  text.options.weight_decay = options_.text.weight_decay.value_or(settings.weight_decay);
  ParameterGroup tokens{.options = text.options};
  tokens.options.lr = options_.text.token_lr.value_or(settings.lr);

  std::vector<TrainedModel> models;
  const auto train = [&](ParameterGroup& group, torch::nn::Module& module, const Weights& weights) {
    models.push_back({module, {.weights = weights}});
    std::ranges::copy(diffusion::parameters_of(module), std::back_inserter(group.parameters));
  };
  const std::uint64_t seed = derive_seed(run_.options.training.seed, kInitialWeights);
  for (std::size_t i = 0; i < members_.size(); ++i) {
    const Member& member = members_[i];
    const bool is_denoiser = member.encoder == nullptr;
    if (!member.whole && !member.lora && !member.tokens) {
      continue; // It has encoded every caption.
    }
    member.base.model.set_recompute(fit.recompute);
    ParameterGroup& group = is_denoiser ? denoiser : text;
    if (member.whole) {
      train(group, member.base.model.module(), member.base.weights);
    } else {
      run_.engine.manage(member.base.model.module(),
                         {.weights = member.base.weights, .store_as_fp8 = is_denoiser && run_.options.fp8_base});
    }
    if (member.lora) {
      train(group, member.lora->module(),
            member.lora->initial_weights(member.base.weights, derive_seed(seed, i),
                                         earlier_.trained.at(member.base.name)));
    }
    if (member.tokens) {
      train(tokens, member.tokens->module(), member.initial_tokens);
    }
  }
  std::vector<ParameterGroup> groups = {denoiser, text, tokens};
  std::erase_if(groups, [](const ParameterGroup& group) { return group.parameters.empty(); });
  return run_.engine.prepare(models, groups);
}

std::string Learner::describe() const {
  std::vector<std::string> parts;
  for (const Member& member : members_) {
    if (member.whole || member.lora) {
      const bool own_rate = member.encoder != nullptr && options_.text.lr;
      parts.push_back(member.base.name + (own_rate ? fmt::format(" (at a rate of {:g})", *options_.text.lr) : ""));
    }
  }
  const auto& lora = options_.lora;
  return fmt::format("Training: {} {}{}{}.",
                     lora ? fmt::format("a {} of rank {} and alpha {:g} on the", lora->use_dora ? "DoRA" : "LoRA",
                                        lora->rank, lora->alpha)
                          : "the whole",
                     fmt::join(parts, ", "), options_.text.tokens.empty() ? "" : ", and the tokens ",
                     fmt::join(token_names(), ", "));
}

std::string Learner::what_opens(const std::string& file) const {
  const std::string folder = run_.options.training.output_dir.string();
  if (file.starts_with("learned_embeds")) {
    return "an added token, for diffusers' load_textual_inversion";
  }
  if (file == kLoraFile) {
    return fmt::format(R"(the LoRA, for diffusers' load_lora_weights("{}", weight_name="{}"){})", folder, file,
                       options_.kohya_format ? "" : "; --output_kohya_format writes one for ComfyUI");
  }
  if (options_.lora) {
    return "the LoRA with kohya's keys, for ComfyUI";
  }
  return file.ends_with(".json")
             ? fmt::format(R"(the pipeline, for diffusers' DiffusionPipeline.from_pretrained("{}"))", folder)
             : "the model as one file, for ComfyUI and diffusers' from_single_file";
}

at::ScalarType Learner::saved_dtype() const {
  const bool as_run = options_.lora && run_.source.family().saves_lora_as_trained && !options_.saved_dtype_chosen;
  return as_run ? run_.engine.dtype() : run_.options.saved_dtype;
}

Weights Learner::trained(const torch::nn::Module& module) const {
  return run_.engine.weights(module, saved_dtype());
}

Weights Learner::trained_weights() const {
  Weights all;
  for (const Member& member : members_) {
    const auto add = [&](const torch::nn::Module& module) {
      const Weights weights = trained(module);
      for (const std::string& name : weights.names()) {
        all.set(member.base.name + "." + name, weights.at(name));
      }
    };
    if (member.whole || member.lora) {
      add(member.whole ? member.base.model.module() : member.lora->module());
    }
    if (member.tokens) {
      add(member.tokens->module());
    }
  }
  return all;
}

std::int64_t Learner::result_bytes(std::int64_t trained_elements) const {
  if (options_.lora) {
    return bytes_of(trained_elements, saved_dtype()) * (options_.kohya_format ? 2 : 1);
  }
  const bool all_twice = run_.options.single_file && !run_.source.family().exports_denoiser_alone;
  std::int64_t total = carried_bytes(run_.source) + (bytes_of(family_.vae.weights) * (all_twice ? 2 : 1));
  for (const Member& member : members_) {
    const bool is_denoiser = member.encoder == nullptr;
    const bool in_folder = is_denoiser || options_.save_text_encoder;
    const bool in_file = is_denoiser ? run_.options.single_file : all_twice;
    const std::int64_t bytes =
        member.whole ? bytes_of(member.base.weights, saved_dtype()) : bytes_of(member.base.weights);
    total += bytes * ((in_folder ? 1 : 0) + (in_file ? 1 : 0));
  }
  return total;
}

std::vector<SavedPart> Learner::pipeline_parts(Layout layout) const {
  std::vector<SavedPart> parts = {family_.vae.saved()};
  for (const Member& member : members_) {
    if (member.encoder != nullptr && layout == Layout::Folder && !options_.save_text_encoder) {
      continue;
    }
    SavedPart& part = parts.emplace_back(member.base);
    if (member.whole) {
      part.weights = trained(part.model.module());
    }
    if (member.tokens && layout == Layout::Folder) { // A single file's readers expect the original table.
      part.weights = member.tokens->merge(part.weights, trained(member.tokens->module()));
    }
  }
  return parts;
}

std::vector<LoraPart> Learner::lora_parts() const {
  std::vector<LoraPart> parts;
  for (const Member& member : members_) {
    if (member.lora) {
      parts.push_back({member.base.name, member.base.model, member.lora->layers(trained(member.lora->module()))});
    }
  }
  std::ranges::copy(earlier_.frozen, std::back_inserter(parts.front().layers));
  return parts;
}

void Learner::save_tokens(const std::filesystem::path& folder) const {
  std::vector<TokenEmbedding> embeddings;
  for (const std::string& name : token_names()) {
    embeddings.push_back({.token = name});
  }
  for (const Member& member : members_) {
    if (member.tokens) {
      const at::Tensor table = trained(member.tokens->module()).at("weight").read();
      for (std::int64_t row = 0; row < table.size(0); ++row) {
        embeddings[row].rows.push_back(StoredTensor::of(table.narrow(0, row, 1)));
      }
    }
  }
  if (!embeddings.empty()) {
    save_embeddings(embeddings, folder);
  }
}

// This comes after the copying, since reading a file again also shows whether it was overwritten meanwhile.
void Learner::check_copied_parts() const {
  std::vector<SavedPart> copied = {family_.vae.saved()};
  for (const Member& member : members_) {
    if (!member.whole && (options_.save_text_encoder || run_.options.single_file)) {
      copied.push_back(member.base);
    }
  }
  for (const SavedPart& part : copied) {
    if (const std::string name = first_non_finite(part.weights); !name.empty()) {
      throw InputError(fmt::format(R"({}: "{}" holds NaN or infinity, so no result was saved. Use a sound {}.)",
                                   part.weights.at(name).origin, name, part.name));
    }
  }
}

void Learner::save(const std::filesystem::path& folder) const {
  save_tokens(folder);
  if (options_.lora) {
    save_lora(run_.source, lora_parts(), label_, folder / kLoraFile);
    if (options_.kohya_format) {
      save_kohya_lora(run_.source, lora_parts(), label_, folder / run_.options.comfy_file(kKohyaLoraFile));
    }
    return;
  }
  save_pipeline(run_.source, pipeline_parts(Layout::Folder), folder);
  for (const Member& member : members_) {
    if (member.tokens) {
      const std::string& name = member.encoder->tokenizer_name;
      diffusion::save_clip_tokenizer(folder / name, token_names(), folder / name);
    }
  }
  if (run_.options.single_file) {
    save_single_file(run_.source, pipeline_parts(Layout::SingleFile), folder / run_.options.comfy_file(kSingleFile));
  }
  check_copied_parts();
}

void Learner::save_for_checkpoint(const std::filesystem::path& folder) const {
  if (options_.lora) {
    save_tokens(folder);
    save_lora(run_.source, lora_parts(), label_, folder / kLoraFile);
  }
}

void Learner::find_trigger(std::span<const Record> records) {
  std::set<std::string_view> first_tags;
  for (const Record& record : records) {
    for (const std::string_view caption : record.captions) {
      first_tags.insert(trimmed(caption.substr(0, caption.find(','))));
    }
  }
  const std::string& prompt = run_.options.training.services.card.instance_prompt;
  label_.trigger = prompt.empty() && first_tags.size() == 1 ? *first_tags.begin() : std::string_view(prompt);
}

void Learner::export_to(const std::filesystem::path& file) const {
  if (options_.lora) {
    save_kohya_lora(run_.source, lora_parts(), label_, file);
  } else {
    save_single_file(run_.source, pipeline_parts(Layout::SingleFile), file);
  }
  save_tokens(file.parent_path() / file.stem());
}

} // namespace dt::examples
