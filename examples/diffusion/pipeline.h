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

/// The name of --output_single_file's result in the output folder.
inline constexpr const char* kSingleFile = "single_file.safetensors";

/// Says what opening the source's parts has found.
void say_notes(const ModelSource& source, Console& console);

/// An image as training sees it.
struct FramedImage {
  const ImageRef* image = nullptr;
  Framing framing;
};

/// A family's models on an engine, with the captions that they will be shown: what every task does alike.
///
/// Captions are added first. Then come the collective calls that encode, and those that load what stays.
class Pipeline {
 public:
  /// `source` and `options` outlive it. Throws InputError.
  Pipeline(const ModelSource& source, const DiffusionOptions& options, const FamilyOptions& family, Engine& engine,
           Console& console);

  [[nodiscard]] Family& family() const { return *family_; }
  /// Throws InputError, naming `flag`, unless the model takes images with such a side.
  void require_side(const std::string& flag, int side) const;
  /// [channels, height, width] for an image of this size.
  [[nodiscard]] std::vector<std::int64_t> latent_shape(Size size) const;
  [[nodiscard]] CheckOptions check_options() const;

  /// Returns its number.
  std::size_t add_caption(const std::string& caption) { return add_captions({caption}); }
  /// Returns the number of the first; the others follow it.
  std::size_t add_captions(const std::vector<std::string>& captions);
  /// From now on CLIP runs in every step, as it must if it learns. The caller gives it to the engine.
  void keep_clip_running() { clip_runs_ = true; }
  /// Says so if captions are longer than the text encoders read.
  void note_long_captions() const;

  /// Collective. Each gives the engine a model only for as long as it encodes. An image's entry holds "moments".
  [[nodiscard]] Entries encode_images(const std::vector<FramedImage>& images, const Fit& fit) const;
  void encode_captions(const Fit& fit);

  /// Collective. For moments() and decode().
  void load_vae(const Fit& fit);
  void release_vae();

  /// A caption's row of a batch, on the CPU. Safe to call from several threads.
  [[nodiscard]] Tensors text(std::size_t caption) const;
  /// Adds to a batch of those, on the device, what CLIP makes of it if it keeps running.
  void finish_text(Tensors& batch) const;

  /// Of pixels on the device, without gradients.
  [[nodiscard]] at::Tensor moments(const at::Tensor& pixels) const;
  /// Normalised latents in fp32, from a batch of moments and of standard normal noise.
  [[nodiscard]] at::Tensor latents(const at::Tensor& moments, const at::Tensor& noise) const;
  /// The same for one cached image, on the CPU.
  [[nodiscard]] at::Tensor draw_latents(const Tensors& entry, Noise& source) const;

  /// Square images' latents. Each of `rows` is from text(), and has the source of the same place.
  [[nodiscard]] at::Tensor sample(
      const std::vector<Tensors>& rows, std::span<Noise> sources, std::int64_t steps,
      const std::function<void()>& pause = [] {}) const;
  /// As Task::decode.
  [[nodiscard]] at::Tensor decode(const at::Tensor& latents) const;

 private:
  [[nodiscard]] bool is_cached(const TextEncoder& encoder) const { return !clip_runs_ || !encoder.clip; }
  /// Both concern either the cached text encoders or the others.
  [[nodiscard]] Tensors tokenize(std::size_t caption, bool cached) const;
  [[nodiscard]] Tensors embed(const Tensors& batch, bool cached) const;
  [[nodiscard]] at::ScalarType encoder_dtype() const;
  [[nodiscard]] Encoder encoder() const;

  const ModelSource& source_;
  const DiffusionOptions& options_;
  Engine& engine_;
  Console& console_;
  std::unique_ptr<Family> family_;
  diffusion::Vae vae_; // The family's is released once it has encoded; this one stays.
  Fit fit_;

  std::vector<std::string> captions_;
  std::optional<std::size_t> empty_caption_;
  bool clip_runs_ = false;
  std::optional<Entries> texts_;
};

} // namespace dt::examples
