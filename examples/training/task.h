#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "dt/optimizer.h"
#include "examples/images/image.h"
#include "examples/support/tensors.h"
#include "examples/training/run_record.h"
#include "examples/training/sample_order.h"

namespace dt::examples {

/// This says how a task trades time for device memory. The planner chooses; only tiles change the result.
struct MemoryChoices {
  /// A micro-batch has so many samples on each rank.
  std::int64_t micro_batch = 1;
  /// This applies to every model that gradients flow through.
  bool recompute = false;
  /// So many images share a batch in validation, in the held-out loss, and as class images.
  std::int64_t images_at_once = 1;
  /// Images or captions that are encoded as one batch.
  std::int64_t encoder_batch = 1;
  /// The VAE works in overlapping tiles with sides of this many pixels; 0 is the whole image.
  std::int64_t encode_tile = 0;
  std::int64_t decode_tile = 0;
};

struct ValidationPrompt {
  /// This is what the sheet shows before its images, such as its conditioning image.
  std::vector<Image> references;
};

struct ImageRequest {
  /// Its place among the task's validation prompts.
  std::size_t prompt = 0;
  std::uint64_t seed = 0;
};

/// A task is what is trained, and on what: all that the loop needs of a trainer and a model family.
///
/// Constructing one checks every input, does nothing slow, and gives the engine no model: the engine's configuration
/// is not final before the run is planned. Then come generate(), encode() and start(), which are collective.
class Task {
 public:
  Task() = default;
  virtual ~Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;

  /// Gives a number for each sample. Samples with the same one have examples of the same shapes, and may share a step.
  [[nodiscard]] virtual std::vector<std::size_t> shape_classes() const = 0;
  /// Says how a person finds the sample: by its file, or its row.
  [[nodiscard]] virtual std::string name_of(std::size_t sample) const = 0;
  /// A run that resumes is compared by these. It reads a little of each model.
  [[nodiscard]] virtual Traits traits() const = 0;

  /// Makes the data that is missing, such as class images. In a rehearsal it makes one batch in two sampling steps.
  virtual void generate(const MemoryChoices& /*fit*/) {}
  /// Gives the traits of that data, which are known only after generate().
  [[nodiscard]] virtual Traits generated_traits() const { return {}; }
  /// Fills the cache.
  virtual void encode(const MemoryChoices& fit) = 0;
  /// Gives the engine the models that training and validation need.
  [[nodiscard]] virtual Optimizer start(const OptimizerOptions& settings, const MemoryChoices& fit) = 0;

  /// Gives one row of a batch, on the CPU, with all of its random draws. Runs on several threads, ahead of its step.
  [[nodiscard]] virtual Tensors example(const Draw& draw) const = 0;
  /// Gives the mean loss of stacked examples, which are on the device, in `step`, from 1. It must not wait for the
  /// device.
  [[nodiscard]] virtual at::Tensor loss(const Tensors& batch, std::int64_t step) const = 0;

  /// Says, after start(), whether part of the loss is computed from the draw alone by weights that never change.
  [[nodiscard]] virtual bool precomputes() const { return false; }
  /// Gives the little of example() that this part reads. Runs on a thread of its own, many steps ahead.
  [[nodiscard]] virtual Tensors cues(const Draw& /*draw*/) const { return {}; }
  /// Computes that part for stacked cues on the device, row by row. loss() uses those rows if its batch has them.
  [[nodiscard]] virtual Tensors precompute(const Tensors& /*cues*/) const { return {}; }

  /// These are as shape_classes() and example(), for the examples that are never trained on. Each has fixed draws.
  [[nodiscard]] virtual std::vector<std::size_t> held_out_classes() const { return {}; }
  [[nodiscard]] virtual Tensors held_out_example(std::size_t /*place*/) const { return {}; }

  [[nodiscard]] virtual std::vector<ValidationPrompt> validation_prompts() const = 0;
  /// Says how many steps a validation image takes.
  [[nodiscard]] virtual std::int64_t sampling_steps() const = 0;
  /// Gives the images' latents, drawn as one batch, each as if it were alone. A rank may call it, and decode(), alone.
  /// It calls `pause` before each step.
  [[nodiscard]] virtual at::Tensor sample(std::span<const ImageRequest> images, std::int64_t steps,
                                          const std::function<void()>& pause) const = 0;
  /// Maps one image's latents, as a batch of one, to [3, height, width] from -1 to 1.
  [[nodiscard]] virtual at::Tensor decode(const at::Tensor& latents) const = 0;

  /// Gives all that learns, in the type in which save() writes it.
  [[nodiscard]] virtual Weights trained_weights() const = 0;
  /// Gives the size of the weights that save() writes, if so many elements are trained.
  [[nodiscard]] virtual std::int64_t result_bytes(std::int64_t trained_elements) const = 0;
  /// Writes the result. Called on one rank alone.
  virtual void save(const std::filesystem::path& folder) const = 0;
  /// Writes the weights as they are now into one file that ComfyUI opens. Called on one rank alone.
  virtual void export_to(const std::filesystem::path& file) const = 0;
  /// Says what opens a file that save() has written, given its name.
  [[nodiscard]] virtual std::string what_opens(const std::string& file) const = 0;
  /// Writes what other programs should find in a checkpoint's folder, if anything. Called on one rank alone.
  virtual void save_for_checkpoint(const std::filesystem::path& /*folder*/) const {}
};

/// Gives the example with the most elements, of the first in each of the `classes`.
[[nodiscard]] Tensors largest_example(const std::vector<std::size_t>& classes,
                                      const std::function<Tensors(std::size_t place)>& example);

} // namespace dt::examples
