// Ten steps of every placement and precision, beside plain single-process LibTorch.
//
// The model has what breaks other runtimes: a tied weight, a weight read outside its module, a parameter that is never
// used, a layer that one rank skips and one that all skip on some steps, a frozen model that gradients flow through,
// and recomputed blocks. Halfway, rank 0 alone runs the model and reads its weights.

#include <dt/recompute.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <cmath>
#include <map>
#include <tuple>

#include "tests/runtime/support.h"

namespace dt::testing {
namespace {

constexpr int kSteps = 10;
constexpr int kLoneStep = 4;
constexpr std::int64_t kWidth = 24;
constexpr std::int64_t kTokens = 50;
constexpr double kMaxNorm = 0.1;
const AdamW kMatrices{.lr = 1e-2, .weight_decay = 0.1};
const AdamW kVectors{.lr = 3e-3, .beta1 = 0.8, .beta2 = 0.99, .eps = 1e-6, .weight_decay = 0};

struct Sample {
  int step = 0;
  int rank = 0;
  int micro_batch = 0;
};

void initialise(torch::nn::Module& module, std::int64_t seed) {
  const torch::NoGradGuard no_grad;
  for (const at::Tensor& parameter : module.parameters()) {
    parameter.copy_(seeded(parameter.sizes(), ++seed) * 0.2);
  }
}

struct Base : torch::nn::Module {
  Base() {
    for (int index = 0; index < 6; ++index) {
      layers.emplace_back(register_module(std::to_string(index), torch::nn::Linear(kWidth, kWidth)));
    }
    initialise(*this, 1000);
  }

  at::Tensor forward(at::Tensor x) {
    for (torch::nn::Linear& layer : layers) {
      x = x + (0.3 * layer(x).tanh());
    }
    return x;
  }

  std::vector<torch::nn::Linear> layers;
};

struct Block : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return x + down(at::gelu(up(norm(x)))); }

  torch::nn::LayerNorm norm = register_module("norm", torch::nn::LayerNorm(std::vector{kWidth}));
  torch::nn::Linear up = register_module("up", torch::nn::Linear(kWidth, 2 * kWidth));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(2 * kWidth, kWidth));
};

struct Net : torch::nn::Module {
  explicit Net(std::int64_t seed) {
    for (int index = 0; index < 5; ++index) {
      blocks.push_back(register_module(std::to_string(index), std::make_shared<Block>()));
    }
    // Registered last but used first, and so the last to get its gradient.
    embedding = register_module("embedding", torch::nn::Embedding(kTokens, kWidth));
    head = register_parameter("head", embedding->weight);
    initialise(*this, seed);
  }

  at::Tensor loss(Base& base, Sample sample, bool recomputed) {
    const at::Device device = head.device();
    const std::int64_t seed = (sample.step * 100) + (sample.rank * 10) + sample.micro_batch;
    const at::Tensor tokens = seeded({2, 6}, seed).mul(1000).abs().to(at::kLong).remainder(kTokens).to(device);
    at::Tensor x = embedding(tokens[0]);
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      const bool one_rank_skips = index == 1 && sample.rank == 1 && sample.step % 2 == 1;
      const bool all_skip = index == 3 && sample.step % 3 == 1;
      if (one_rank_skips || all_skip) {
        continue;
      }
      const auto run = [block = blocks[index]](const std::vector<at::Tensor>& inputs) {
        return std::vector{block->forward(inputs[0])};
      };
      x = (recomputed && index % 2 == 0 ? recompute(run, {x}) : run({x}))[0];
      if (index == 2) {
        x = base.forward(x);
      }
    }
    x = x * (1 + blocks[0]->up->weight.t().mean(1));
    return at::cross_entropy_loss(at::linear(x, head).to(at::kFloat), tokens[1]);
  }

  at::Tensor unused = register_parameter("unused", at::ones({300}));
  std::vector<std::shared_ptr<Block>> blocks;
  torch::nn::Embedding embedding = nullptr;
  at::Tensor head;
};

std::map<std::string, at::Tensor> distinct_parameters(const Net& net) {
  std::map<std::string, at::Tensor> parameters;
  for (const auto& item : net.named_parameters()) {
    if (item.key() != "head") {
      parameters[item.key()] = item.value();
    }
  }
  return parameters;
}

double lr_factor(int step) {
  return 1 - (0.05 * step);
}

struct History {
  std::vector<double> losses;
  std::vector<double> norms;
  double lone_loss = 0;
  std::map<std::string, at::Tensor> halfway;
  std::map<std::string, at::Tensor> last;
};

/// The weight that a master stands for: in bf16, ties round away from zero.
at::Tensor rounded(const at::Tensor& master, at::ScalarType dtype) {
  if (dtype != at::kBFloat16) {
    return master.to(dtype);
  }
  return master.view(at::kInt).add(0x8000).bitwise_and(-0x10000).view(at::kFloat).to(dtype);
}

/// One process that runs every rank's micro-batches in turn, with weights of the given type and fp32 masters.
class Reference {
 public:
  Reference(at::ScalarType dtype, at::Device device) : dtype_(dtype), loss_scale_(dtype == at::kHalf ? 65536 : 1) {
    std::array<std::vector<at::Tensor>, 2> groups;
    for (const auto& [name, parameter] : distinct_parameters(net_)) {
      masters_[name] = parameter.detach().clone().requires_grad_();
      groups.at(parameter.dim() == 1 ? 1 : 0).push_back(masters_[name]);
    }
    const auto group = [](const std::vector<at::Tensor>& members, const AdamW& settings) {
      auto options = torch::optim::AdamWOptions().betas({settings.beta1, settings.beta2});
      options.eps(settings.eps).weight_decay(settings.weight_decay);
      return torch::optim::OptimizerParamGroup(members, std::make_unique<torch::optim::AdamWOptions>(options));
    };
    optimizer_.emplace(std::vector{group(groups[0], kMatrices), group(groups[1], kVectors)});
    net_.to(device, dtype);
    base_.to(device, dtype);
    publish();
  }

  History train(int accumulation) {
    History history;
    for (int step = 0; step < kSteps; ++step) {
      optimizer_->zero_grad();
      double loss = 0;
      for (int sample = 0; sample < ranks() * accumulation; ++sample) {
        loss += add_gradient({step, sample % ranks(), sample / ranks()}, accumulation) / ranks() / accumulation;
      }
      history.losses.push_back(loss);
      history.norms.push_back(update(step));
      if (step == kLoneStep) {
        history.lone_loss = net_.loss(base_, {.step = 99}, false).item<double>();
        history.halfway = snapshot();
      }
    }
    history.last = snapshot();
    return history;
  }

 private:
  double add_gradient(Sample sample, int accumulation) {
    net_.zero_grad();
    const at::Tensor loss = net_.loss(base_, sample, false);
    (loss * (loss_scale_ / accumulation)).backward();
    for (const auto& [name, parameter] : distinct_parameters(net_)) {
      if (parameter.grad().defined()) {
        const at::Tensor part = parameter.grad().cpu().to(at::kFloat) / (loss_scale_ * ranks());
        at::Tensor& sum = masters_[name].mutable_grad();
        sum = sum.defined() ? sum + part : part;
      }
    }
    return loss.item<double>();
  }

  double update(int step) {
    std::vector<at::Tensor> all;
    for (const auto& [name, master] : masters_) {
      all.push_back(master);
    }
    const double norm = torch::nn::utils::clip_grad_norm_(all, kMaxNorm);
    if (!std::isfinite(norm)) {
      loss_scale_ /= 2;
      return norm;
    }
    optimizer_->param_groups()[0].options().set_lr(kMatrices.lr * lr_factor(step));
    optimizer_->param_groups()[1].options().set_lr(kVectors.lr);
    optimizer_->step();
    publish();
    return norm;
  }

  void publish() {
    const torch::NoGradGuard no_grad;
    for (const auto& [name, parameter] : distinct_parameters(net_)) {
      parameter.copy_(rounded(masters_[name].detach(), dtype_));
    }
  }

  [[nodiscard]] std::map<std::string, at::Tensor> snapshot() const {
    std::map<std::string, at::Tensor> copy;
    for (const auto& [name, master] : masters_) {
      copy[name] = master.detach().clone();
    }
    return copy;
  }

  at::ScalarType dtype_;
  double loss_scale_;
  Base base_;
  Net net_{0};
  std::map<std::string, at::Tensor> masters_;
  std::optional<torch::optim::AdamW> optimizer_;
};

std::map<std::string, at::Tensor> read_masters(Engine& engine, const Net& net) {
  const Weights weights = engine.weights(net);
  std::map<std::string, at::Tensor> masters;
  for (const std::string& name : weights.names()) {
    masters[name] = weights.at(name).read();
  }
  return masters;
}

History train(Engine& engine) {
  Base base;
  Net net(engine.rank() * 500); // Rank 0's values count.
  std::vector<ParameterGroup> groups{{.options = kMatrices}, {.options = kVectors}};
  for (const at::Tensor& parameter : net.parameters()) {
    groups[parameter.dim() == 1 ? 1 : 0].parameters.push_back(parameter);
  }
  engine.manage(base);
  Optimizer optimizer = engine.prepare({{net}}, groups);
  optimizer.set_max_grad_norm(kMaxNorm);

  History history;
  std::vector<at::Tensor> losses;
  const int accumulation = engine.config().gradient_accumulation_steps;
  for (int step = 0; step < kSteps; ++step) {
    optimizer.options(0).lr = kMatrices.lr * lr_factor(step);
    for (int micro_batch = 0; micro_batch < accumulation; ++micro_batch) {
      const at::Tensor loss = net.loss(base, {step, engine.rank(), micro_batch}, true);
      engine.backward(loss);
      losses.push_back(loss.detach()); // Read at the end: waiting for the device here would hide races.
      const auto result = optimizer.step();
      EXPECT_EQ(result.has_value(), micro_batch + 1 == accumulation);
      if (result) {
        history.norms.push_back(result->grad_norm);
        EXPECT_EQ(result->skipped, !std::isfinite(result->grad_norm));
      }
    }
    if (step == kLoneStep && engine.rank() == 0) {
      const torch::NoGradGuard no_grad;
      history.halfway = read_masters(engine, net);
      history.lone_loss = net.loss(base, {.step = 99}, true).item<double>();
    }
  }
  const at::Tensor means = at::stack(losses).cpu().to(at::kDouble).view({kSteps, accumulation}).mean(1);
  history.losses = engine.all_reduce({means.data_ptr<double>(), means.data_ptr<double>() + kSteps}, Reduction::Mean);
  if (engine.rank() == 0) { // The others are already destroying their engines.
    history.last = read_masters(engine, net);
  }
  return history;
}

/// The distance between two sets of weights, relative to how far training moved them.
double relative_error(const std::map<std::string, at::Tensor>& actual,
                      const std::map<std::string, at::Tensor>& expected) {
  double error = 0;
  double moved = 0;
  for (const auto& [name, start] : distinct_parameters(Net(0))) {
    error += (actual.at(name) - expected.at(name)).square().sum().item<double>();
    moved += (start - expected.at(name)).square().sum().item<double>();
  }
  return std::sqrt(error / moved);
}

struct Tolerance {
  double loss;
  double weights;
};

// In fp32 only the order of sums differs. In 16 bits dt rounds the mean gradient of each micro-batch once, which moves
// a few weights to a neighbouring 16-bit value; the error then grows to about the type's precision in the loss, and ten
// times that in the weights, since Adam magnifies the smallest gradients.
Tolerance tolerance_for(Precision precision) {
  switch (precision) {
    case Precision::Fp32:
      return {2e-6, 1e-4};
    case Precision::Fp16:
      return {1e-3, 1e-2};
    default:
      return {8e-3, 8e-2};
  }
}

class Parity : public ::testing::TestWithParam<Config> {};

TEST_P(Parity, MatchesPlainLibTorchOverTenSteps) {
  const Config& config = GetParam();
  History actual;
  const History* expected = nullptr;
  {
    Engine engine(config);
    static std::map<std::tuple<Precision, int, bool>, History> references;
    const at::Device device = engine.device().is_cuda() ? engine.device() : at::kCPU;
    History& reference = references[{config.mixed_precision, config.gradient_accumulation_steps, device.is_cpu()}];
    if (reference.losses.empty()) {
      reference = Reference(engine.dtype(), device).train(config.gradient_accumulation_steps);
    }
    expected = &reference;
    actual = train(engine);
  }

  const Tolerance tolerance = tolerance_for(config.mixed_precision);
  double loss_error = 0;
  int updates = 0;
  for (int step = 0; step < kSteps; ++step) {
    loss_error = std::max(loss_error, std::abs((actual.losses[step] / expected->losses[step]) - 1));
    EXPECT_NEAR(actual.losses[step], expected->losses[step], tolerance.loss * expected->losses[step]) << step;
    EXPECT_EQ(std::isfinite(actual.norms[step]), std::isfinite(expected->norms[step])) << step;
    if (std::isfinite(expected->norms[step])) {
      ++updates;
      EXPECT_GT(expected->norms[step], kMaxNorm) << "clipping is not active on step " << step;
      EXPECT_NEAR(actual.norms[step], expected->norms[step], 10 * tolerance.loss * expected->norms[step]) << step;
    }
  }
  EXPECT_GE(updates, kSteps - 3);
  if (rank() == 0) {
    EXPECT_NEAR(actual.lone_loss, expected->lone_loss, tolerance.loss * expected->lone_loss);
    EXPECT_LE(relative_error(actual.halfway, expected->halfway), tolerance.weights);
    EXPECT_LE(relative_error(actual.last, expected->last), tolerance.weights);
    EXPECT_TRUE(actual.last.at("unused").equal(expected->last.at("unused")));
    EXPECT_TRUE(actual.last.at("head").equal(actual.last.at("embedding.weight")));
    RecordProperty("loss_error", ::testing::PrintToString(loss_error));
    RecordProperty("weight_error", ::testing::PrintToString(relative_error(actual.last, expected->last)));
  }
}

std::vector<Config> matrix() {
  std::vector<Config> configs;
  for (const DeviceKind device : {DeviceKind::Cpu, accelerator()}) {
    for (Config config : placements(device)) {
      for (const Precision precision : {Precision::Fp32, Precision::Bf16, Precision::Fp16}) {
        config.mixed_precision = precision;
        config.bucket_size = precision == Precision::Fp32 ? 8192 : 4096;
        config.gradient_accumulation_steps = 2;
        config.weight_cache = 0;
        configs.push_back(config);
        // Without accumulation the gradient takes another path home. These runs also keep some weights cached.
        if (device != DeviceKind::Cpu) {
          config.gradient_accumulation_steps = 1;
          config.weight_cache = precision == Precision::Fp32 ? 16384 : 8192;
          configs.push_back(config);
        }
      }
    }
  }
  return configs;
}

INSTANTIATE_TEST_SUITE_P(Matrix, Parity, ::testing::ValuesIn(matrix()),
                         [](const auto& instance) { return describe(instance.param); });

} // namespace
} // namespace dt::testing
