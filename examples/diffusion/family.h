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

/// CLIP reads so many tokens at once, its start and end tokens among them.
inline constexpr std::int64_t kClipLength = 77;

/// This is the ControlNet to build where the source has none to start from.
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
  /// This is 0 if no image will be drawn.
  std::int64_t sampling_steps = 0;
  /// A family that has several samplers draws with this one, or else with the one that the model's files name.
  std::optional<diffusion::SamplerKind> sampler;
  /// Without it, images are steered away from the empty prompt, as the family's pipeline encodes that.
  std::optional<std::string> negative_prompt;
};

struct TextEncoder {
  SavedPart part;
  /// This is the same model, unless it is T5, which is never trained.
  std::optional<diffusion::ClipEncoder> clip;
  /// This names the tokenizer's part in the source.
  std::string tokenizer_name;
  std::unique_ptr<diffusion::Tokenizer> tokenizer;
  /// A caption is so many chunks of `length` tokens, which the model reads one by one.
  std::int64_t length = 0;
  std::int64_t chunks = 1;
  /// So many of the model's last layers are left out.
  std::int64_t skipped_layers = 0;
  /// Numbers in what `run` gives for one caption, about.
  std::int64_t output_size = 0;
  /// Maps a batch of ids, and of attention masks if those are used, to what the denoiser reads.
  std::function<Tensors(const at::Tensor& ids, const at::Tensor& mask)> run;
};

/// Holds what a sampler starts from.
struct SamplingInputs {
  /// The encoded prompts, and "condition" for a ControlNet, are on the device.
  Tensors batch;
  /// This holds as many encoded negative prompts. It is empty if none is given and the family wants none.
  Tensors negative;
  diffusion::NoiseSource noise;
  int resolution = 0;
  std::int64_t steps = 0;
  /// Called before each pass of the denoiser. It may throw.
  std::function<void()> pause = [] {};
};

/// Holds the models that FamilySpec::open builds, and computes with them. They are checked, but hold no memory yet.
///
/// Latents are normalised, in fp32, and [batch, channels, height, width].
class Family {
 public:
  virtual ~Family() = default;
  Family(const Family&) = delete;
  Family& operator=(const Family&) = delete;

  Component<diffusion::Vae> vae;
  std::vector<TextEncoder> text_encoders;
  SavedPart denoiser;
  /// It has the weights that training starts from, and exists only with FamilyOptions::controlnet.
  std::optional<SavedPart> controlnet;

  /// An image's sides must be a multiple of this.
  int side_multiple = 0;
  /// A ControlNet's "condition" is latents if this is set. Otherwise it is pixels, from 0 to 1.
  bool encodes_condition = false;
  /// If this is set, the negative prompt is the empty one by default.
  bool wants_empty_prompt = false;

  /// Applies to the denoiser and the ControlNet.
  void set_recompute(bool recompute) const;

  /// Draws on the CPU, for one sample with latents of `shape`, [channels, height, width]: its "noise", then its
  /// "timestep", with the "level" of noise and the "weight" of the loss that follow from that. A `place` from 0 to
  /// 1 fixes the timestep, as a share of the family's schedule.
  [[nodiscard]] Tensors draw(at::IntArrayRef shape, Noise& source, std::optional<double> place = {}) const;

  /// Gives each sample's loss. `batch` holds the "clean" latents, what draw() gave, the encoded captions and SDXL's
  /// "time_ids"; perhaps a "condition", and a "mask" of one channel.
  [[nodiscard]] at::Tensor losses(const Tensors& batch) const;

  /// These three are as the Task's. `row` is an example, of which only the draws and the captions are read.
  [[nodiscard]] virtual bool precomputes() const { return false; }
  [[nodiscard]] virtual Tensors cues(const Tensors& /*row*/) const { return {}; }
  [[nodiscard]] virtual Tensors precompute(const Tensors& /*cues*/) const { return {}; }

  /// As the family's diffusers pipeline draws, with its default guidance.
  [[nodiscard]] virtual at::Tensor sample(const SamplingInputs& inputs) const = 0;

 protected:
  struct Level {
    double timestep = 0;
    double level = 0;
    double weight = 1;
  };

  Family(const ModelSource& source, const FamilyOptions& settings, SavedPart opened_denoiser);

  [[nodiscard]] virtual at::Tensor draw_noise(at::IntArrayRef shape, Noise& source) const = 0;
  [[nodiscard]] virtual Level draw_level(Noise& source, std::optional<double> place) const = 0;
  /// Gives the prediction for the noised latents, minus what it should be, in fp32.
  [[nodiscard]] virtual at::Tensor error(const Tensors& batch) const = 0;

  /// Opens the CLIP encoder `part` and its tokenizer. `select` names what the denoiser reads of its output.
  const diffusion::ClipOptions& add_clip(const ModelSource& source, const std::string& part,
                                         const std::string& tokenizer, Tensors (*select)(const diffusion::ClipOutput&),
                                         std::int64_t skipped_layers = 0);

  /// Each throws InputError if parts do not fit each other.
  static void require_equal(const Part& part, const char* what, std::int64_t has, std::int64_t wanted);
  static void require_vocabulary(const Part& part, std::int64_t has, const diffusion::Tokenizer& tokenizer);

  const FamilyOptions options;
};

/// Gives what SDXL is told of an image: its original size, and where a window of which size was cut.
[[nodiscard]] at::Tensor time_ids(Size original, int top, int left, Size window);

} // namespace dt::examples
