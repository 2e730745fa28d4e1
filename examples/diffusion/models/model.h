#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/models/config_source.h"
#include "examples/diffusion/models/format.h"

namespace torch::nn {
class Module;
} // namespace torch::nn

namespace dt::diffusion {

/// A handle to a plain torch::nn module whose parameters are named as in its published files. Copies share the module.
///
/// Floating-point inputs may be of any type, and are cast to the parameters' type, which the outputs have. All inputs
/// must be on the parameters' device.
class Model {
 public:
  /// What an engine takes over.
  [[nodiscard]] torch::nn::Module& module() const { return *module_; }

  [[nodiscard]] const Format& file_format() const { return *format_; }
  /// In the module's order.
  [[nodiscard]] std::vector<ParameterShape> parameter_shapes() const;

  /// The weights in a component's folder, such as `<pipeline>/vae`, under this module's names. `variant` is the word
  /// before the extension, such as "fp16"; a component that lacks it is read from its plain files. Throws InputError
  /// unless every parameter is there in its shape. Works on a module built under BuildEmpty.
  [[nodiscard]] Weights open_weights(const std::filesystem::path& folder, const std::string& variant = {}) const;

  /// The parameters themselves, for a module that no engine has taken over.
  [[nodiscard]] Weights own_weights() const;

  /// Writes config.json and `weights`, named as in this module, so that diffusers or transformers loads the folder.
  void save(const std::filesystem::path& folder, const Weights& weights, const std::string& variant = {},
            const SaveOptions& options = {}) const;

 protected:
  Model(std::shared_ptr<torch::nn::Module> module, Format format);

 private:
  std::shared_ptr<torch::nn::Module> module_;
  std::shared_ptr<const Format> format_;
};

/// For callers that do without torch::nn's headers.
[[nodiscard]] std::vector<at::Tensor> parameters_of(const torch::nn::Module& module);

} // namespace dt::diffusion
