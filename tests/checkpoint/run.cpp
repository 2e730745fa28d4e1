#include "tests/checkpoint/run.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>
#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>
#include <torch/nn/module.h>

#include <cstdlib>
#include <set>

#include "comm/world.h"

namespace dt::testing {
namespace {

constexpr std::int64_t kGlobalBatch = 12;

/// Values that owe nothing to a random generator, which a later LibTorch might change.
at::Tensor pattern(at::IntArrayRef shape, double phase) {
  const at::Tensor places = at::arange(c10::multiply_integers(shape), at::kDouble);
  return places.square().mul(0.37).add(phase).sin().to(at::kFloat).view(shape);
}

std::shared_ptr<torch::nn::Module> make_model(std::int64_t width, double phase) {
  auto model = std::make_shared<torch::nn::Module>();
  model->register_parameter("weight", pattern({width, width}, phase).mul(0.2));
  const at::Tensor bias = model->register_parameter("bias", pattern({width}, phase + 1).mul(0.1));
  model->register_parameter("tied", bias);
  model->register_parameter("rare", pattern({width}, phase + 2).mul(0.1));
  model->register_parameter("frozen", pattern({width}, phase + 3).mul(0.1), /*requires_grad=*/false);
  model->register_buffer("seen", at::zeros({width}));
  return model;
}

} // namespace

TrainingRun::TrainingRun(const RunOptions& options) : noisy_(options.noisy), engine(options.config) {
  for (const double phase : {0.0, 10.0, 20.0}) {
    models_.push_back(make_model(options.width, phase));
  }
  const auto group = [&](std::size_t model, double lr) {
    return ParameterGroup{{parameter(model, "weight"), parameter(model, "bias"), parameter(model, "rare")},
                          {.lr = lr, .eps = 1e-4, .state = options.state}};
  };
  optimizers.push_back(engine.prepare({{*models_[0]}, {*models_[1]}}, {group(0, 1e-2), group(1, 2e-2)}));
  optimizers.push_back(engine.prepare({{*models_[2]}}, {group(2, 5e-3)}));
  for (const at::Device device : {at::Device(at::kCPU), engine.device()}) {
    at::Generator generator = at::globalContext().defaultGenerator(device);
    generator.set_current_seed(100 + rank());
  }
}

at::Tensor TrainingRun::parameter(std::size_t model, const std::string& name) const {
  return models_.at(model)->named_parameters()[name];
}

void TrainingRun::backward(int step) {
  const std::int64_t width = parameter(0, "bias").numel();
  const int accumulation = engine.config().gradient_accumulation_steps;
  const std::int64_t rows = kGlobalBatch / ranks() / accumulation;
  loss_ = 0;
  for (int part = 0; part < accumulation; ++part) {
    at::Tensor x = pattern({kGlobalBatch, width}, step).narrow(0, ((part * ranks()) + rank()) * rows, rows);
    x = (noisy_ ? x + at::rand(x.sizes()) : x).to(engine.device(), engine.dtype());
    x = noisy_ ? x * at::rand(x.sizes(), x.options()) : x;
    for (std::size_t model = 0; model < models_.size(); ++model) {
      models_[model]->named_buffers()["seen"].add_(x.detach().mean(0));
      x = (x.matmul(parameter(model, "weight")) + parameter(model, "bias")).tanh() + parameter(model, "tied");
      x = x + parameter(model, step % 3 == 0 ? "rare" : "frozen");
    }
    // Large enough that fp16 has to lower its loss scale.
    const at::Tensor loss = x.to(at::kFloat).square().mean() * 100;
    engine.backward(loss);
    loss_ += loss.item<double>() / accumulation;
  }
}

void TrainingRun::step() {
  for (Optimizer& optimizer : optimizers) {
    optimizer.step();
    optimizer.options().lr *= 0.9;
  }
}

std::vector<double> TrainingRun::train(int first, int end) {
  std::vector<double> losses;
  for (int number = first; number < end; ++number) {
    backward(number);
    step();
    losses.push_back(loss_);
  }
  return engine.all_reduce(losses, Reduction::Mean);
}

std::map<std::string, at::Tensor> TrainingRun::values() {
  std::map<std::string, at::Tensor> all;
  const std::vector<std::string> places{"0/0/", "0/1/", "1/0/"};
  for (std::size_t model = 0; model < models_.size(); ++model) {
    const Weights weights = engine.weights(*models_[model]);
    for (const std::string& name : weights.names()) {
      all[places[model] + name] = weights.at(name).read();
    }
  }
  return all;
}

Scratch::Scratch() {
  std::string name = std::filesystem::temp_directory_path() / "dt-checkpoint-XXXXXX";
  TORCH_CHECK(rank() != 0 || ::mkdtemp(name.data()) != nullptr, "cannot make ", name);
  path_ = comm::World().all_gather_text(name).front();
}

Scratch::~Scratch() {
  if (std::uncaught_exceptions() == 0) {
    meet();
  }
  if (rank() == 0) {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }
}

void meet() {
  comm::World().barrier();
}

std::vector<std::string> differences(const std::map<std::string, at::Tensor>& left,
                                     const std::map<std::string, at::Tensor>& right) {
  std::set<std::string> names;
  for (const auto* side : {&left, &right}) {
    for (const auto& [name, tensor] : *side) {
      if (!left.contains(name) || !right.contains(name) || !left.at(name).equal(right.at(name))) {
        names.insert(name);
      }
    }
  }
  return {names.begin(), names.end()};
}

} // namespace dt::testing
