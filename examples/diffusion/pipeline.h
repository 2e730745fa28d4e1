#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "dt/engine.h"
#include "examples/data/check.h"
#include "examples/data/encoding.h"
#include "examples/diffusion/family.h"
#include "examples/training/task.h"

namespace dt::examples {

/// This is the name of --output_single_file's result in the output folder.
inline constexpr const char* kSingleFile = "single_file.safetensors";

/// Every part of a diffusion trainer works with these. They outlive it.
struct RunContext {
  const ModelSource& source;
  const DiffusionOptions& options;
  Engine& engine;
  Console& console;
};

/// This is an image as training sees it.
struct FramedImage {
  const ImageRef* image = nullptr;
  Framing framing;
};

/// Holds a family's models on an engine, with the captions that they will be shown.
///
/// Captions are added first. Then come the collective calls that encode, and those that load what stays.
class Pipeline {
 public:
  /// Says what opening the models has found. Throws InputError.
  Pipeline(const RunContext& run, const FamilyOptions& family);

  [[nodiscard]] Family& family() const { return *family_; }
  /// Throws InputError, naming `flag`, unless the model takes images with such a side.
  void require_side(const std::string& flag, int side) const;
  /// Gives [channels, height, width] for an image of this size.
  [[nodiscard]] std::vector<std::int64_t> latent_shape(Size size) const;
  [[nodiscard]] CheckOptions check_options() const;
  /// Names the images that are enlarged more than twice, or of which a crop keeps less than half.
  void note_poor_framings(const std::vector<FramedImage>& images) const;

  /// Returns its number.
  std::size_t add_caption(const std::string& caption) { return add_captions({caption}); }
  /// Returns the number of the first; the others follow it.
  std::size_t add_captions(const std::vector<std::string>& captions);
  /// Does the same for captions that drawn_text() will be asked for. If any of them can vary, the text encoders run in
  /// every step from now on.
  std::size_t add_trained_captions(const std::vector<std::string>& captions);
  /// From now on CLIP runs in every step, as it must if it learns. The caller gives it to the engine.
  void keep_clip_running() { clip_runs_ = true; }
  /// Says so if captions are longer than the text encoders read, or if none has the tags that a flag would vary.
  void note_captions() const;

  /// Collective. Each gives the engine a model only for as long as it encodes. An image's entry holds "moments".
  [[nodiscard]] Entries encode_images(const std::vector<FramedImage>& images, const MemoryChoices& fit) const;
  void encode_captions(const MemoryChoices& fit);

  /// Collective. moments() and decode() need the VAE loaded.
  void load_vae(const MemoryChoices& fit);
  void release_vae();
  /// Collective. Gives the engine the frozen text encoders that must run in every step.
  void load_text_encoders();

  /// Gives a caption's row of a batch, on the CPU. It is safe to call from several threads.
  [[nodiscard]] Tensors text(std::size_t caption) const;
  /// Gives the row for the draw with this seed: the caption as --shuffle_caption and its like vary it, or the empty one
  /// if `chance`, from 0 to 1, is below --caption_dropout_rate.
  [[nodiscard]] Tensors drawn_text(std::size_t caption, double chance, std::uint64_t seed) const;
  /// Adds to a batch of those, on the device, what the text encoders that keep running make of it.
  void finish_text(Tensors& batch) const;

  /// Encodes pixels on the device, without gradients.
  [[nodiscard]] at::Tensor moments(const at::Tensor& pixels) const;
  /// Gives normalised latents in fp32, from a batch of moments and of standard normal noise.
  [[nodiscard]] at::Tensor latents(const at::Tensor& moments, const at::Tensor& noise) const;
  /// Does the same for one cached image, on the CPU.
  [[nodiscard]] at::Tensor draw_latents(const Tensors& entry, Noise& source) const;

  /// Draws the latents of square images. Each of `rows` is from text(), and has the source of the same place.
  [[nodiscard]] at::Tensor sample(
      const std::vector<Tensors>& rows, std::span<Noise> sources, std::int64_t steps,
      const std::function<void()>& pause = [] {}) const;
  /// Does what Task::decode does.
  [[nodiscard]] at::Tensor decode(const at::Tensor& latents) const;

 private:
  [[nodiscard]] bool learns(const TextEncoder& encoder) const { return clip_runs_ && encoder.clip; }
  [[nodiscard]] bool is_cached(const TextEncoder& encoder) const { return !captions_vary_ && !learns(encoder); }
  /// Both concern either the cached text encoders or the others.
  [[nodiscard]] Tensors tokenize(const std::string& caption, bool cached) const;
  [[nodiscard]] Tensors embed(const Tensors& batch, bool cached) const;
  [[nodiscard]] at::ScalarType encoder_dtype() const;

  RunContext run_;
  std::unique_ptr<Family> family_;
  diffusion::Vae vae_; // The family's is released once it has encoded; this one stays.
  MemoryChoices fit_;

  std::vector<std::string> captions_;
  std::optional<std::size_t> negative_prompt_;
  std::optional<std::size_t> empty_caption_;
  bool clip_runs_ = false;
  bool captions_vary_ = false;
  Entries texts_;
};

} // namespace dt::examples
