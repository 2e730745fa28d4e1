#pragma once

#include <dt/checkpoint.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tests/runtime/support.h"

namespace dt::testing {

struct RunOptions {
  Config config = paging_config();
  StateType state = StateType::Fp32;
  /// Draws from the default generators, so that the run depends on how many ranks there are.
  bool noisy = false;
  std::int64_t width = 23;
};

/// Training of three small models under two optimizers. They have a tied parameter, a frozen one, one that is used on
/// every third step only, sizes that no block divides, and a buffer that differs between ranks.
///
/// The checkpoints in format-1/ are of these models, so they must stay as they are.
class TrainingRun {
 public:
  explicit TrainingRun(const RunOptions& options);

  /// Steps count from 0. Their losses are returned.
  std::vector<double> train(int first, int end);
  void backward(int step);
  void step();

  /// Each model's parameters and buffers, as `optimizer/model/name`.
  [[nodiscard]] std::map<std::string, at::Tensor> values();
  [[nodiscard]] at::Tensor parameter(std::size_t model, const std::string& name) const;

 private:
  std::vector<std::shared_ptr<torch::nn::Module>> models_; // They outlive the engine.
  bool noisy_;
  double loss_ = 0;

 public:
  Engine engine;
  std::vector<Optimizer> optimizers;
};

/// An empty folder that all ranks share. Making and ending one are collective.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[nodiscard]] std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// Collective. A barrier that needs no engine.
void meet();

/// The names whose tensors differ in any bit, or that only one side has.
[[nodiscard]] std::vector<std::string> differences(const std::map<std::string, at::Tensor>& left,
                                                   const std::map<std::string, at::Tensor>& right);

} // namespace dt::testing
