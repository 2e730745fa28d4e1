#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dt/weights.h"
#include "examples/data/digest.h"
#include "examples/diffusion/families/spec.h"
#include "examples/diffusion/models/model.h"
#include "examples/services/hub.h"

namespace dt::diffusion {
class Tokenizer;
} // namespace dt::diffusion

namespace dt::examples {

class SingleFile;

/// Each name is a folder, a .safetensors file or a Hub id. All but `model` may be empty.
struct ModelRequest {
  std::string model;
  /// This pipeline gives a single file what it lacks.
  std::string config;
  std::string vae;
  /// This becomes the part "controlnet".
  std::string controlnet;
  /// This stands for the part "tokenizer", and gives a single file every tokenizer.
  std::string tokenizer;
  /// This folder stands for the part "text_encoder".
  std::string text_encoder;
  /// These are kohya's names for the text encoders and for FLUX's VAE.
  std::string clip_l;
  std::string clip_g;
  std::string t5xxl;
  std::string ae;
  std::string variant;
  /// It is "epsilon" or "v_prediction", or empty to take the model's.
  std::string prediction_type;
  /// Its revision is that of `model` alone.
  HubOptions hub;
  /// In a dry run, weights and vocabularies may be absent, and no weights are downloaded. A rehearsal implies it.
  bool describe_only = false;
};

/// Holds what has been learnt about a model's files so far.
struct Findings {
  std::vector<std::string> problems;
  std::vector<std::string> notes;
};

/// Holds the contents of small files, by their names.
using SmallFiles = std::map<std::string, std::string>;

/// This is one part of a pipeline: "unet", "transformer", "controlnet", "vae", "text_encoder", "text_encoder_2",
/// "tokenizer", "tokenizer_2" or "scheduler". Its config and a tokenizer's files are read once, at the start, and its
/// weight files stay open. So what is hashed, used and saved is the same content, whatever happens to the folder
/// meanwhile.
struct Part {
  std::string name;
  diffusion::ConfigSource config;
  /// Its folder, or the single file that holds it.
  std::filesystem::path path;
  std::string variant;
  const FamilySpec* family = nullptr;
  bool describe_only = false;
  /// It is shared by the parts of a ModelSource.
  std::shared_ptr<Findings> findings;
  /// This is null if the part has a folder.
  std::shared_ptr<const SingleFile> file;
  SmallFiles tokenizer_files;

  /// Gives the tensors for exactly this model's parameters. Only headers are read. Bad files go to `findings`, and give
  /// tensors that cannot be read.
  [[nodiscard]] Weights open_weights(const diffusion::Model& model) const;
  /// Changes with the part's settings, and with the files of the `weights` that open_weights gave. A rehearsal reads
  /// nothing.
  [[nodiscard]] Digest digest(const Weights& weights = {}) const;
};

/// This is Stable Diffusion's filter for images. Training does not use it, but a saved pipeline carries it on.
struct SafetyChecker {
  /// Its config and that of its feature extractor, by their paths from the pipeline's folder.
  SmallFiles configs;
  Weights weights;
};

/// Finds a pipeline's parts, wherever they lie. Open each as a Component, and then call verify().
class ModelSource {
 public:
  /// Downloads what is missing. Throws InputError.
  explicit ModelSource(const ModelRequest& request);

  [[nodiscard]] const FamilySpec& family() const { return *family_; }
  [[nodiscard]] bool has(const std::string& name) const { return parts_.contains(name); }
  [[nodiscard]] const Part& part(const std::string& name) const;
  /// Opens "tokenizer" or "tokenizer_2", of the kind that the family has there. CLIP's takes `added` tokens.
  [[nodiscard]] std::unique_ptr<diffusion::Tokenizer> open_tokenizer(const std::string& name,
                                                                     const std::vector<std::string>& added = {}) const;
  /// Gives a line for the user: what the denoiser predicts, and how that is known.
  [[nodiscard]] const std::string& prediction_line() const { return prediction_line_; }
  /// Says whether the pipeline takes zeros for an empty negative prompt.
  [[nodiscard]] bool force_zeros_for_empty_prompt() const { return force_zeros_; }
  [[nodiscard]] const std::optional<SafetyChecker>& safety_checker() const { return safety_checker_; }

  /// Throws one InputError that names every bad file met since construction.
  void verify() const;
  /// Leaves a line for the user.
  void note(std::string line) const { findings_->notes.push_back(std::move(line)); }
  /// Gives the lines that have been left since the last call.
  [[nodiscard]] std::vector<std::string> take_notes() const { return std::exchange(findings_->notes, {}); }

 private:
  class Finder;

  const FamilySpec* family_ = nullptr;
  std::optional<SafetyChecker> safety_checker_;
  std::map<std::string, Part> parts_;
  bool force_zeros_ = true;
  std::string prediction_line_;
  std::shared_ptr<Findings> findings_ = std::make_shared<Findings>();
};

} // namespace dt::examples
