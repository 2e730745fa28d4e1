#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "examples/diffusion/component.h"
#include "examples/diffusion/models/clip.h"
#include "examples/diffusion/models/vae.h"
#include "examples/diffusion/options.h"
#include "examples/diffusion/samplers/sampler.h"
#include "examples/diffusion/tokenizers/tokenizer.h"
#include "examples/support/tensors.h"

namespace dt::examples {

/// The ControlNet to build where the source has none to start from.
struct NewControlNet {
  std::int64_t double_layers = 0;
  std::int64_t single_layers = 0;
  std::uint64_t seed = 0;
};

struct FamilyOptions {
  TextOptions text;
  ObjectiveOptions objective;
  /// Without it the denoiser runs alone.
  std::optional<NewControlNet> controlnet;
  /// 0 if no image will be drawn.
  std::int64_t sampling_steps = 0;
  /// Stable Diffusion's.
  diffusion::SamplerKind sampler = diffusion::SamplerKind::DpmSolver;
};

struct TextEncoder {
  SavedPart part;
  /// The same model, unless it is T5, which is never trained.
  std::optional<diffusion::ClipEncoder> clip;
  /// The source's part.
  std::string tokenizer_name;
  std::unique_ptr<diffusion::Tokenizer> tokenizer;
  std::int64_t length = 0;
  /// Numbers in what `run` gives for one caption, about.
  std::int64_t output_size = 0;
  /// From a batch of ids, and of attention masks if those are used, to what the denoiser reads.
  std::function<Tensors(const at::Tensor& ids, const at::Tensor& mask)> run;
};

/// What a sampler starts from.
struct SamplingInputs {
  /// On the device: the encoded prompts, and "condition" for a ControlNet.
  Tensors batch;
  /// As many encoded empty prompts, if the family wants them.
  Tensors empty;
  diffusion::NoiseSource noise;
  int resolution = 0;
  std::int64_t steps = 0;
  /// Called before each pass of the denoiser. It may throw.
  std::function<void()> pause = [] {};
};

/// All that differs between FLUX and the kinds of Stable Diffusion. Its parts are checked, but hold no memory.
///
/// Latents are normalised, in fp32, and [batch, channels, height, width].
class Family {
 public:
  virtual ~Family() = default;
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;

  Component<diffusion::Vae> vae;
  std::vector<TextEncoder> text_encoders;

  /// The UNet or the transformer.
  [[nodiscard]] virtual SavedPart denoiser() const = 0;
  /// With the weights that training starts from. Only with FamilyOptions::controlnet.
  [[nodiscard]] virtual SavedPart controlnet() const = 0;
  /// In the denoiser and the ControlNet.
  virtual void set_recompute(bool recompute) const = 0;

  /// What an image's sides must be a multiple of.
  [[nodiscard]] virtual int side_multiple() const = 0;
  /// Whether a ControlNet's "condition" is latents. Otherwise it is pixels, from 0 to 1.
  [[nodiscard]] virtual bool encodes_condition() const = 0;
  /// Whether sampling reads SamplingInputs::empty.
  [[nodiscard]] virtual bool wants_empty_prompt() const = 0;
  /// The denoiser's layers that diffusers' scripts adapt.
  [[nodiscard]] virtual std::vector<std::string> lora_targets() const = 0;

  /// On the CPU, for one sample with latents of `shape`, [channels, height, width]: its "noise", then its "timestep",
  /// with the "level" of noise and the "weight" of the loss that follow from that.
  [[nodiscard]] Tensors draw(at::IntArrayRef shape, Noise& source) const;

  /// Each sample's loss. `batch` holds the "clean" latents, what draw() gave, the encoded captions and SDXL's
  /// "time_ids"; perhaps a "condition", and a "mask" of one channel.
  [[nodiscard]] at::Tensor losses(const Tensors& batch) const;

  /// As the family's diffusers pipeline draws, with its default guidance.
  [[nodiscard]] virtual at::Tensor sample(const SamplingInputs& inputs) const = 0;

 protected:
  struct Level {
    double timestep = 0;
    double level = 0;
    double weight = 1;
  };

  Family(const ModelSource& source, const FamilyOptions& settings);

  [[nodiscard]] virtual at::Tensor draw_noise(at::IntArrayRef shape, Noise& source) const = 0;
  [[nodiscard]] virtual Level draw_level(Noise& source) const = 0;
  /// The prediction for the noised latents, minus what it should be, in fp32.
  [[nodiscard]] virtual at::Tensor error(const Tensors& batch) const = 0;

  /// Opens the CLIP encoder `part` and its tokenizer. `select` names what the denoiser reads of its output.
  const diffusion::ClipOptions& add_clip(const ModelSource& source, const std::string& part,
                                         const std::string& tokenizer, Tensors (*select)(const diffusion::ClipOutput&));

  /// Each throws InputError if parts do not fit each other.
  static void require_equal(const Part& part, const char* what, std::int64_t has, std::int64_t wanted);
  static void require_vocabulary(const Part& part, std::int64_t has, const diffusion::Tokenizer& tokenizer);

  const FamilyOptions options;
};

/// Throws InputError for a missing file, or parts that do not fit each other.
[[nodiscard]] std::unique_ptr<Family> open_flux_family(const ModelSource& source, const FamilyOptions& options);
[[nodiscard]] std::unique_ptr<Family> open_unet_family(const ModelSource& source, const FamilyOptions& options);

/// What SDXL is told of an image: its original size, and where a window of which size was cut.
[[nodiscard]] at::Tensor time_ids(Size original, int top, int left, Size window);

} // namespace dt::examples
