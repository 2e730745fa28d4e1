// Lets the Python tests run the models and tokenizers. Each line of standard input is a JSON request, and gets one line
// in reply. Tensors travel in safetensors files.

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>
#include <torch/nn/module.h>
#include <nlohmann/json.hpp>

#include <map>
#include <optional>
#include <string>
#include <type_traits>

#include "dt/empty.h"
#include "dt/engine.h"
#include "examples/diffusion/files/layout.h"
#include "examples/diffusion/models/clip.h"
#include "examples/diffusion/models/flux.h"
#include "examples/diffusion/models/lora.h"
#include "examples/diffusion/models/t5.h"
#include "examples/diffusion/models/unet.h"
#include "examples/diffusion/models/vae.h"
#include "examples/diffusion/samplers/sampler.h"
#include "examples/diffusion/tokenizers/tokenizer.h"
#include "simulator/simulator.h"
#include "tests/support/probe.h"

namespace dt::diffusion {
namespace {

using nlohmann::json;
using Tensors = std::map<std::string, at::Tensor>;

std::string text(const json& request, const char* key) {
  return request.value(key, "");
}

std::filesystem::path folder(const json& request) {
  return text(request, "folder");
}

/// From the config in "folder", with any of "num_layers", "num_single_layers" and "recompute" that the request sets.
template <typename Kind, typename Source = Kind>
Kind build(const json& request) {
  auto options = Source::read_options(folder(request));
  if constexpr (std::is_same_v<decltype(options), FluxOptions>) {
    options.num_layers = request.value("num_layers", options.num_layers);
    options.num_single_layers = request.value("num_single_layers", options.num_single_layers);
  }
  const Kind model(options);
  if constexpr (!std::is_same_v<Kind, Vae> && !std::is_same_v<Kind, T5Encoder>) {
    model.set_recompute(request.value("recompute", false));
  }
  return model;
}

template <typename Kind, typename Source = Kind>
Kind build_empty(const json& request) {
  const BuildEmpty empty;
  return build<Kind, Source>(request);
}

Weights weights_of(const Model& model, const json& request, const std::string& variant = "") {
  const char* part = model.file_format().stem == kTransformersStem ? "text_encoder" : "unet";
  return examples::open_folder(folder(request), part, variant, model);
}

Model build_any(const json& request) {
  const std::map<std::string, Model (*)(const json&)> builders = {
      {"transformer", [](const json& given) -> Model { return build<FluxTransformer>(given); }},
      {"controlnet", [](const json& given) -> Model { return build<FluxControlNet>(given); }},
      {"controlnet_of_base", [](const json& given) -> Model { return build<FluxControlNet, FluxTransformer>(given); }},
      {"unet", [](const json& given) -> Model { return build<Unet>(given); }},
      {"unet_controlnet", [](const json& given) -> Model { return build<UnetControlNet>(given); }},
      {"controlnet_of_unet", [](const json& given) -> Model { return build<UnetControlNet, Unet>(given); }},
      {"vae", [](const json& given) -> Model { return build<Vae>(given); }},
      {"clip", [](const json& given) -> Model { return build<ClipEncoder>(given); }},
      {"t5", [](const json& given) -> Model { return build<T5Encoder>(given); }}};
  return builders.at(text(request, "model"))(request);
}

/// Holds the models of one request on its "device" and in its "dtype", and their inputs. With "engine", an
/// object of Config's fields, an engine holds them as frozen models. With "hollow", the device has shapes alone, and no
/// weights are read.
class Bench {
 public:
  explicit Bench(const json& request) : request_(request) {
    const std::map<std::string, at::ScalarType> types = {
        {"fp32", at::kFloat}, {"bf16", at::kBFloat16}, {"fp16", at::kHalf}};
    dtype_ = types.at(request.value("dtype", "fp32"));
    const std::string device = request.value("device", "cpu");
    if (request.contains("engine")) {
      Config config;
      config.set("device", device);
      for (const auto& [name, value] : request.at("engine").items()) {
        config.set(name, value.get<std::string>());
      }
      device_ = engine_.emplace(config).device();
    } else {
      device_ = device == "sim" ? sim::install({.shapes_only = hollow()}) : at::Device(device);
    }
    const Weights file = Weights::open(text(request, "inputs"));
    for (const std::string& name : file.names()) {
      inputs[name] = file.at(name).read().clone().to(device_);
    }
  }

  [[nodiscard]] bool hollow() const { return request_.value("hollow", false); }

  /// Gives a module's parameters the values of the inputs whose names are theirs after `prefix`.
  void fill(torch::nn::Module& module, const std::string& prefix) const {
    for (const auto& parameter : module.named_parameters()) {
      parameter.value().set_data(hollow() ? at::empty(parameter.value().sizes(), at::device(device_).dtype(dtype_))
                                          : inputs.at(prefix + parameter.key()));
    }
  }

  template <typename Kind, typename Source = Kind>
  Kind load(const json& source) {
    if (hollow()) {
      const Kind model = build_empty<Kind, Source>(source);
      fill(model.module(), "");
      return model;
    }
    const Kind model = engine_ ? build_empty<Kind>(source) : build<Kind>(source);
    const Weights weights = weights_of(model, source, text(source, "variant"));
    if (engine_) {
      engine_->manage(model.module(), {.weights = weights, .dtype = dtype_});
      return model;
    }
    for (const auto& parameter : model.module().named_parameters()) {
      parameter.value().set_data(weights.at(parameter.key()).read().clone().to(device_, dtype_));
    }
    return model;
  }

  [[nodiscard]] FluxInputs flux_inputs() const {
    const at::Tensor& latents = inputs.at("latents");
    return {.image = pack_latents(latents),
            .image_ids = image_ids(latents.size(2), latents.size(3), latents.device()),
            .text = inputs.at("text"),
            .pooled = inputs.at("pooled"),
            .timestep = inputs.at("timestep"),
            .guidance = inputs.at("guidance")};
  }

  [[nodiscard]] UnetInputs unet_inputs() const {
    return {.latents = inputs.at("latents"),
            .timestep = inputs.at("timestep"),
            .text = inputs.at("text"),
            .pooled = inputs.at("pooled"),
            .time_ids = inputs.at("time_ids")};
  }

  void reply(const Tensors& outputs) const {
    Weights file;
    for (const auto& [name, tensor] : outputs) {
      file.set(name, StoredTensor::of(tensor.detach().cpu().contiguous()));
    }
    file.save(text(request_, "outputs"));
  }

  Tensors inputs;

 private:
  const json& request_;
  at::ScalarType dtype_;
  at::Device device_ = at::kCPU;
  std::optional<Engine> engine_;
};

void freeze(const Model& model) {
  for (const at::Tensor& parameter : model.module().parameters()) {
    parameter.set_requires_grad(false);
  }
}

void add_gradients(Tensors& outputs, const torch::nn::Module& module) {
  for (const auto& parameter : module.named_parameters()) {
    if (parameter.value().grad().defined()) {
      outputs["gradient." + parameter.key()] = parameter.value().grad();
    }
  }
}

LoraOptions lora_options(const json& lora) {
  return {.rank = lora.at("r"),
          .alpha = lora.at("lora_alpha"),
          .dropout = lora.value("lora_dropout", 0.0),
          .use_dora = lora.value("use_dora", false),
          .targets = lora.at("target_modules").get<std::vector<std::string>>()};
}

/// The LoRA that the request asks for, if any, with the inputs "lora.<name>" as its weights.
std::optional<Lora> adapt(const Bench& bench, const Model& model, const json& request) {
  if (!request.contains("lora")) {
    return std::nullopt;
  }
  freeze(model);
  Lora lora(model, lora_options(request.at("lora")));
  bench.fill(lora.module(), "lora.");
  at::manual_seed(0);
  return lora;
}

/// The prediction, and the gradients of its product with "direction". With a "base", the model is a ControlNet.
Tensors run_unet(Bench& bench, const json& request) {
  const auto unet = bench.load<Unet>(request.value("base", request));
  const std::optional<Lora> lora = adapt(bench, unet, request);
  const at::Tensor text = bench.inputs.at("text").requires_grad_();
  std::optional<UnetControlNet> controlnet;
  UnetResiduals residuals;
  if (request.contains("base")) {
    freeze(unet);
    controlnet = bench.load<UnetControlNet, Unet>(request);
    check_compatible(controlnet->options(), unet.options());
    residuals = controlnet->forward(bench.unet_inputs(), bench.inputs.at("condition"));
  }
  const at::Tensor prediction = unet.forward(bench.unet_inputs(), residuals);
  (prediction * bench.inputs.at("direction")).sum().backward();
  Tensors outputs = {{"prediction", prediction}, {"gradient.text", text.grad()}};
  add_gradients(outputs, lora ? lora->module() : controlnet ? controlnet->module() : unet.module());
  return outputs;
}

/// Every output, and the gradients of the sum of their sines. The input "added.weight" adds tokens from "first_id" on.
Tensors train_clip(Bench& bench, const json& request) {
  const auto clip = bench.load<ClipEncoder>(request);
  const std::optional<Lora> lora = adapt(bench, clip, request);
  std::optional<AddedTokens> added;
  if (request.contains("first_id")) {
    freeze(clip);
    bench.fill(added.emplace(clip, request.at("first_id"), bench.inputs.at("added.weight").size(0)).module(), "added.");
  }
  const ClipOutput output = clip.forward(bench.inputs.at("ids"), bench.inputs["mask"]);
  Tensors outputs = {{"states", output.last_hidden_state},
                     {"pooled", output.pooled},
                     {"penultimate", output.penultimate_hidden_state}};
  if (output.projected.defined()) {
    outputs["projected"] = output.projected;
  }
  std::vector<at::Tensor> sums;
  for (const auto& named : outputs) {
    sums.push_back(named.second.sin().sum());
  }
  at::stack(sums).sum().backward();
  add_gradients(outputs, lora ? lora->module() : added ? added->module() : clip.module());
  return outputs;
}

/// Samples from a made-up model with the rows of "noise", and gives the schedule's figures.
Tensors run_sampler(Bench& bench, const json& request) {
  const Sampler sampler(folder(request),
                        find_sampler(request.value("class", scheduler_class(folder(request)))).value());
  const at::Tensor& noise = bench.inputs.at("noise");
  std::int64_t drawn = 0;
  const at::Tensor latents =
      sampler.sample([](const at::Tensor& x,
                        const at::Tensor& timesteps) { return x * 0.7 + (x + timesteps.view({-1, 1}) / 40).sin() / 4; },
                     [&] { return noise[drawn++]; }, request.at("steps"));
  const NoiseSchedule schedule(folder(request));
  std::vector<double> figures;
  for (std::int64_t t = 0; t < schedule.timesteps(); ++t) {
    figures.insert(figures.end(), {schedule.alpha_bar(t), schedule.snr(t), schedule.min_snr_weight(t, 5)});
  }
  const at::Tensor& alpha_bars = bench.inputs.at("alpha_bars");
  return {{"latents", latents},
          {"figures", at::tensor(figures, at::kFloat).view({-1, 3})},
          {"noisy", NoiseSchedule::add_noise(noise[0], noise[1], alpha_bars)},
          {"target", schedule.target(noise[0], noise[1], alpha_bars)}};
}

/// The residuals, the prediction, and the gradients of its product with "direction".
Tensors run_controlnet(Bench& bench, const json& request) {
  const auto base = bench.load<FluxTransformer>(request.at("base"));
  const auto controlnet = bench.load<FluxControlNet>(request);
  check_compatible(controlnet.options(), base.options());
  freeze(base);
  const at::Tensor condition = bench.inputs.at("condition").requires_grad_();
  const FluxResiduals residuals = controlnet.forward(bench.flux_inputs(), pack_latents(condition));
  const at::Tensor prediction = base.forward(bench.flux_inputs(), residuals);
  (prediction * bench.inputs.at("direction")).sum().backward();

  Tensors outputs = {{"prediction", prediction}, {"gradient.condition", condition.grad()}};
  for (std::size_t i = 0; i < residuals.double_blocks.size(); ++i) {
    outputs["double." + std::to_string(i)] = residuals.double_blocks[i];
  }
  for (std::size_t i = 0; i < residuals.single_blocks.size(); ++i) {
    outputs["single." + std::to_string(i)] = residuals.single_blocks[i];
  }
  add_gradients(outputs, controlnet.module());
  return outputs;
}

Tensors run_model(Bench& bench, const json& request) {
  const std::string model = text(request, "model");
  const std::map<std::string, Tensors (*)(Bench&, const json&)> runners = {
      {"controlnet", run_controlnet}, {"unet", run_unet}, {"trained_clip", train_clip}, {"sampler", run_sampler}};
  if (runners.contains(model)) {
    return runners.at(model)(bench, request);
  }
  const at::NoGradGuard no_grad;
  if (model == "transformer") {
    const at::Tensor& latents = bench.inputs.at("latents");
    const at::Tensor tokens = bench.load<FluxTransformer>(request).forward(bench.flux_inputs());
    return {{"velocity", unpack_latents(tokens, latents.size(2), latents.size(3))}};
  }
  if (model == "vae") {
    const auto vae = bench.load<Vae>(request);
    const std::int64_t tile = request.value("tile", 0);
    const at::Tensor moments = vae.encode(bench.inputs.at("pixels"), tile);
    const at::Tensor& noise = bench.inputs.at("noise");
    return {{"moments", moments},
            {"latents", normalize_latents(sample_latents(moments, noise.to(moments.scalar_type())), vae.options())},
            {"pixels", vae.decode(denormalize_latents(noise, vae.options()), tile)}};
  }
  if (model == "clip") {
    const ClipOutput output = bench.load<ClipEncoder>(request).forward(bench.inputs.at("ids"));
    return {{"states", output.last_hidden_state}, {"pooled", output.pooled}};
  }
  return {{"states", bench.load<T5Encoder>(request).forward(bench.inputs.at("ids"))}};
}

/// A hollow run has no values to give. It answers with the most bytes that the device held.
json run(const json& request) {
  Bench bench(request);
  const Tensors outputs = run_model(bench, request);
  if (bench.hollow()) {
    return at::accelerator::getDeviceStats(0).allocated_bytes[0].peak;
  }
  bench.reply(outputs);
  return {};
}

json shapes(const json& request) {
  const BuildEmpty empty;
  json result = json::object();
  for (const auto& parameter : build_any(request).module().named_parameters()) {
    result[parameter.key()] = parameter.value().sizes().vec();
  }
  return result;
}

/// Reads the weights of "folder", and saves them in "to".
json save(const json& request) {
  const Model model = build_any(request);
  model.save(text(request, "to"), weights_of(model, request), text(request, "variant"));
  return {};
}

json start_controlnet(const json& request) {
  const BuildEmpty empty;
  const Weights base = weights_of(build<FluxTransformer>({{"folder", request.at("folder")}}), request);
  const auto controlnet = build<FluxControlNet, FluxTransformer>(request);
  controlnet.save(text(request, "to"), controlnet.initial_weights(base));
  return {};
}

json start_unet_controlnet(const json& request) {
  const auto controlnet = build_empty<UnetControlNet, Unet>(request);
  const Weights unet = weights_of(build_empty<Unet>(request), request);
  controlnet.save(text(request, "to"), controlnet.initial_weights(unet, request.at("seed")));
  return {};
}

/// Writes a UNet's new LoRA into the file "to", layer by layer.
json start_lora(const json& request) {
  const auto unet = build_empty<Unet>(request);
  const Lora lora(unet, lora_options(request.at("lora")));
  Weights file;
  for (const LoraLayer& layer : lora.layers(lora.initial_weights(weights_of(unet, request), request.at("seed")))) {
    file.set(layer.path + ".lora_A.weight", layer.down);
    file.set(layer.path + ".lora_B.weight", layer.up);
    if (layer.magnitude) {
      file.set(layer.path + ".lora_magnitude_vector", *layer.magnitude);
    }
  }
  file.save(text(request, "to"));
  return {};
}

/// Saves in the file "to" the encoder's weights, with new rows from "first_id" on, which start from "initializers".
json add_rows(const json& request) {
  const auto clip = build_empty<ClipEncoder>(request);
  const auto initializers = request.at("initializers").get<std::vector<std::vector<std::int64_t>>>();
  const AddedTokens added(clip, request.at("first_id"), std::ssize(initializers));
  const Weights weights = weights_of(clip, request);
  added.merge(weights, added.initial_weights(weights, initializers)).save(text(request, "to"));
  return {};
}

json add_tokens(const json& request) {
  save_clip_tokenizer(folder(request), request.at("added").get<std::vector<std::string>>(), text(request, "to"));
  return {};
}

json tokenize(const json& request) {
  const auto tokenizer = text(request, "kind") == "t5"
                             ? open_t5_tokenizer(folder(request))
                             : open_clip_tokenizer(folder(request), request.value("added", std::vector<std::string>()));
  json result = {{"vocab_size", tokenizer->vocab_size()}};
  for (const json& entry : request.at("texts")) {
    // A list of bytes can say what a JSON string cannot.
    const std::vector<char> bytes = entry.is_array() ? entry.get<std::vector<char>>() : std::vector<char>();
    const std::string input = entry.is_array() ? std::string(bytes.begin(), bytes.end()) : entry.get<std::string>();
    result["ids"].push_back(tokenizer->encode(input, request.at("length")));
    result["counts"].push_back(tokenizer->count(input));
  }
  return result;
}

} // namespace
} // namespace dt::diffusion

int main() {
  using namespace dt::diffusion;
  dt::testing::serve({{"run", run},
                      {"shapes", shapes},
                      {"save", save},
                      {"start_controlnet", start_controlnet},
                      {"tokenize", tokenize},
                      {"start_unet_controlnet", start_unet_controlnet},
                      {"start_lora", start_lora},
                      {"add_rows", add_rows},
                      {"add_tokens", add_tokens}},
                     json::error_handler_t::replace);
}
