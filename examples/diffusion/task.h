#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "examples/diffusion/pipeline.h"

namespace dt::examples {

/// This is one of the fixed draws at which a held-out image is measured.
struct HeldOutDraw {
  /// This is the image's place among the held-out records.
  std::size_t image = 0;
  std::uint64_t seed = 0;
  /// Family::draw takes this in the place of a random timestep.
  double level = 0;
};

/// Implements what the tasks on a Pipeline do alike.
class DiffusionTask : public Task {
 public:
  [[nodiscard]] std::int64_t sampling_steps() const final { return run_.options.sampling_steps; }
  [[nodiscard]] at::Tensor sample(std::span<const ImageRequest> images, std::int64_t steps,
                                  const std::function<void()>& pause) const final;
  [[nodiscard]] at::Tensor decode(const at::Tensor& latents) const final { return pipeline_.decode(latents); }

  [[nodiscard]] bool precomputes() const final;

  [[nodiscard]] std::vector<std::size_t> held_out_classes() const final;
  [[nodiscard]] Tensors held_out_example(std::size_t place) const final;

 protected:
  /// Reads the samples, but checks no image yet. Throws InputError.
  DiffusionTask(const RunContext& run, const FamilyOptions& family);

  /// Collective. Describes the data, and checks the images of samples_ and of `others`. Throws InputError for those
  /// that are bad, and for problems_.
  void check_data(std::span<Record> others, bool crops_vary);
  /// Gives the size that an image has in its steps.
  [[nodiscard]] Size size_of(const Record& record) const { return buckets_.nearest(record.images[0].size()); }

  /// Makes the row of a validation prompt. What it draws from `source` comes before the image's own noise.
  [[nodiscard]] virtual Tensors prompt_row(std::size_t prompt, Noise& source) const = 0;
  /// Makes a row with nothing that only serves training: no flip, no random crop, no varied caption, no class image.
  [[nodiscard]] virtual Tensors held_out_row(const HeldOutDraw& draw) const = 0;
  /// Gives the traits that all tasks have: the base's models and settings, and the checked samples. The denoiser
  /// binds if it is frozen, since the checkpoint then holds only what is added to it.
  [[nodiscard]] Traits shared_traits(bool denoiser_is_frozen) const;

  RunContext run_;
  Pipeline pipeline_;
  Buckets buckets_;
  // These two gather what is found in the data until check_data() reports it.
  Problems problems_;
  Notes notes_;
  Samples samples_;
};

} // namespace dt::examples
