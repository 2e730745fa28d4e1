#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "examples/diffusion/pipeline.h"
#include "examples/train_dreambooth/earlier_lora.h"

namespace dt::examples {

/// Holds what learns in a DreamBooth run, and saves it: whole models or LoRAs on them, and added tokens.
class Learner {
 public:
  /// Gives the pipeline's models their adapters and tokens. All arguments outlive it, and an earlier LoRA may set the
  /// rank and alpha in `options`. Throws InputError.
  Learner(const RunContext& run, DreamBoothOptions& options, Pipeline& pipeline);

  /// Collective. The optimizer's groups are the denoiser's, then those of the text encoders and of the tokens if they
  /// learn.
  [[nodiscard]] Optimizer start(const OptimizerOptions& settings, const MemoryChoices& fit);

  /// Gives a line that says what learns.
  [[nodiscard]] std::string describe() const;

  /// These three are as in Task.
  [[nodiscard]] std::string what_opens(const std::string& file) const;
  [[nodiscard]] Weights trained_weights() const;
  [[nodiscard]] std::int64_t result_bytes(std::int64_t trained_elements) const;
  /// Each is for one rank alone.
  void save(const std::filesystem::path& folder) const;
  /// Writes a LoRA as diffusers loads it, with any added tokens. A whole model is too large to write twice.
  void save_for_checkpoint(const std::filesystem::path& folder) const;
  /// Writes one file that ComfyUI opens. Added tokens go into a folder of the same name.
  void export_to(const std::filesystem::path& file) const;

  /// Takes the words that call the subject up, for a LoRA's header: the instance prompt, or else the tag that all
  /// captions start with.
  void find_trigger(std::span<const Record> records);
  [[nodiscard]] const EarlierLora& earlier() const { return earlier_; }

 private:
  enum class Layout : std::uint8_t { Folder, SingleFile };

  /// This is the denoiser or a text encoder.
  struct Member {
    SavedPart base;
    /// It is null for the denoiser.
    const TextEncoder* encoder = nullptr;
    /// This says whether its own weights learn.
    bool whole = false;
    std::optional<diffusion::Lora> lora;
    std::optional<diffusion::AddedTokens> tokens;
    Weights initial_tokens;
  };

  void adapt(Member& member, std::vector<std::string> targets, bool chosen = false);
  void add_tokens(Member& member, TextEncoder& encoder) const;
  [[nodiscard]] std::vector<std::string> token_names() const;

  [[nodiscard]] at::ScalarType saved_dtype() const;
  [[nodiscard]] Weights trained(const torch::nn::Module& module) const;
  [[nodiscard]] std::vector<SavedPart> pipeline_parts(Layout layout) const;
  [[nodiscard]] std::vector<LoraPart> lora_parts() const;
  void check_copied_parts() const;
  void save_tokens(const std::filesystem::path& folder) const;

  RunContext run_;
  const DreamBoothOptions& options_;
  const Family& family_;
  EarlierLora earlier_;
  LoraLabel label_;
  std::vector<Member> members_; // The denoiser is first.
};

} // namespace dt::examples
