#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/models/config_source.h"
#include "examples/diffusion/models/format.h"

namespace torch::nn {
class Module;
} // namespace torch::nn

namespace dt::diffusion {

/// This is a handle to a plain torch::nn module whose parameters are named as in its published files. Copies share the
/// module.
///
/// Floating-point inputs may be of any type, and are cast to the parameters' type, which the outputs have. All inputs
/// must be on the parameters' device.
class Model {
 public:
  /// An engine takes this module over.
  [[nodiscard]] torch::nn::Module& module() const { return *module_; }

  [[nodiscard]] const Format& file_format() const { return *format_; }
  /// Lists the parameters in the module's order.
  [[nodiscard]] std::vector<ParameterShape> parameter_shapes() const;

  /// With `recompute`, a model that gradients flow through keeps only each block's inputs for backward, and runs the
  /// block again there.
  void set_recompute(bool recompute) const;

  /// Writes config.json and `weights`, named as in this module, so that diffusers loads the folder. It is for a model
  /// that can be made anew, and so has no source's config to pass on.
  void save(const std::filesystem::path& folder, const Weights& weights, const std::string& variant = {}) const;

 protected:
  Model(std::shared_ptr<torch::nn::Module> module, Format format);

 private:
  std::shared_ptr<torch::nn::Module> module_;
  std::shared_ptr<const Format> format_;
};

/// A model keeps the options that it was built from. Its class reads them from a config with `read_options`.
template <typename Options>
class ModelWith : public Model {
 public:
  [[nodiscard]] const Options& options() const { return *options_; }

 protected:
  ModelWith(const Options& options, std::shared_ptr<torch::nn::Module> module, Format format)
      : Model(std::move(module), std::move(format)), options_(std::make_shared<const Options>(options)) {}

 private:
  std::shared_ptr<const Options> options_;
};

/// This serves callers that do without torch::nn's headers.
[[nodiscard]] std::vector<at::Tensor> parameters_of(const torch::nn::Module& module);

} // namespace dt::diffusion
