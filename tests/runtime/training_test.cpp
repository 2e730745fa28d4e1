// What a training loop may do beyond the plain one of the parity test. Every rank feeds the same data here, so that
// one plain process is the reference.

#include <dt/errors.h>
#include <dt/recompute.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <array>
#include <cmath>
#include <limits>

#include "comm/world.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

const AdamW kAdamW{.lr = 1e-2, .eps = 1e-4};
constexpr double kClose = 2e-5;

torch::optim::AdamW plain_adamw(const torch::nn::Module& module) {
  return torch::optim::AdamW(module.parameters(), torch::optim::AdamWOptions(kAdamW.lr).eps(kAdamW.eps));
}

/// Trains a Stack on `loss_of` for three steps, under the engine and without, and compares the weights.
void expect_plain_result(const Config& config, const std::function<at::Tensor(Stack&, int step)>& loss_of) {
  SCOPED_TRACE(describe(config));
  Stack plain;
  auto reference = plain_adamw(plain);
  Engine engine(config);
  Stack model;
  Optimizer optimizer = engine.prepare(model, kAdamW);
  for (int step = 0; step < 3; ++step) {
    reference.zero_grad();
    loss_of(plain, step).backward();
    reference.step();
    engine.backward(loss_of(model, step));
    optimizer.step();
  }
  EXPECT_LT(largest_difference(flat(model, &engine), flat(plain)), kClose);
}

/// The placements that differ in kind.
std::vector<Config> some_placements() {
  const std::vector<Config> all = placements(accelerator());
  const std::vector<Config> cpu = placements(DeviceKind::Cpu);
  return {all[0], all[3], all[4], all[10], all[12], all[13], all[14], all[15], cpu[0], cpu[12], cpu[15]};
}

TEST(Training, OneOperatorMayUseEveryWeight) {
  expect_plain_result(paging_config(), [](Stack& model, int step) {
    std::vector<at::Tensor> weights;
    for (const torch::nn::Linear& layer : model.layers) {
      weights.push_back(layer->weight);
    }
    return at::linear(model.input(step), at::cat(weights)).tanh().mean();
  });
}

/// Hides a layer from the graph, as reentrant checkpointing does: its gradients come from a backward of their own.
struct Hidden : torch::autograd::Function<Hidden> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x, Stack* model) {
    context->save_for_backward({x, model->layers[3]->weight});
    return at::linear(x, model->layers[3]->weight);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list gradients) {
    const at::AutoGradMode with_gradients(true);
    const auto saved = context->get_saved_variables();
    const at::Tensor x = saved[0].detach().requires_grad_();
    at::linear(x, saved[1]).backward(gradients[0]);
    return {x.grad(), at::Tensor()};
  }
};

TEST(Training, LateAndRepeatedGradientsCount) {
  for (const Config& config : some_placements()) {
    expect_plain_result(config, [](Stack& model, int step) {
      const at::Tensor x = Hidden::apply(model.layers[0](model.input(step)), &model);
      return Hidden::apply(model.forward(x), &model).square().mean();
    });
  }
}

TEST(Training, OneRanksLateGradientsCountThoughTheOthersGoOn) {
  const auto loss_of = [](Stack& model, int of_rank, int seed) {
    const at::Tensor x = model.forward(model.input(seed));
    return (of_rank == 0 ? Hidden::apply(x, &model) : x).square().mean();
  };
  Stack plain(5);
  auto reference = plain_adamw(plain);
  for (int index = 0; index < 2 * ranks(); ++index) {
    (loss_of(plain, index / 2, 1 + (index % 2)) / (2 * ranks())).backward();
  }
  reference.step();

  comm::World outside;
  for (Config config : some_placements()) {
    config.gradient_accumulation_steps = 2;
    Engine engine(config);
    Stack model(5);
    Optimizer optimizer = engine.prepare(model, kAdamW);
    for (const int seed : {0, 1, 2}) { // The first micro-batch is discarded.
      engine.backward(loss_of(model, rank(), seed));
      outside.barrier();
      EXPECT_EQ(seed > 0 && optimizer.step(), seed == 2);
      if (seed == 1) {
        engine.barrier(); // The late gradients that it sends must not make zero_grad() discard the window.
      }
      optimizer.zero_grad();
    }
    EXPECT_LT(largest_difference(flat(model, &engine), flat(plain)), kClose) << describe(config);
  }
}

TEST(Training, RanksMayUseLayersInOppositeOrders) {
  const auto loss_of = [](Stack& model, int of_rank) {
    at::Tensor x = model.input(of_rank);
    for (std::size_t index = 0; index < model.layers.size(); ++index) {
      x = x + (0.3 * model.layers[of_rank % 2 == 0 ? index : model.layers.size() - 1 - index](x).tanh());
    }
    return x.square().mean();
  };
  Stack plain(16);
  auto reference = plain_adamw(plain);
  Engine engine(paging_config());
  Stack model(16);
  Optimizer optimizer = engine.prepare(model, kAdamW);
  std::int64_t spilled = 0;
  model.layers[2]->weight.register_hook(
      [&](const at::Tensor&) { spilled = std::max(spilled, engine.memory().host["waiting gradients"]); });
  for (int step = 0; step < 2; ++step) {
    reference.zero_grad();
    for (int other = 0; other < ranks(); ++other) {
      (loss_of(plain, other) / ranks()).backward();
    }
    reference.step();
    engine.backward(loss_of(model, rank()));
    optimizer.step();
  }
  EXPECT_LT(largest_difference(flat(model, &engine), flat(plain)), kClose);
  if (rank() == 0) { // Its first gradients wait for the other ranks' last, and not on the device.
    EXPECT_EQ(spilled > 0, ranks() > 1);
  }
}

TEST(Training, AModelMayRunBetweenBackwardAndStep) {
  std::vector<Config> configs = placements(accelerator());
  configs.push_back(placements(DeviceKind::Cpu).back());
  for (const Config& config : configs) {
    Stack plain(20);
    auto reference = plain_adamw(plain);
    plain.loss().backward();
    reference.step();

    Engine engine(config);
    Stack model(20);
    Optimizer optimizer = engine.prepare(model, kAdamW);
    const at::Tensor input = model.input();
    engine.backward(model.loss());
    model.layers[12](input); // What it fetches ahead is still on its way when the update starts.
    optimizer.step();
    EXPECT_LT(largest_difference(flat(model, &engine), flat(plain)), kClose) << describe(config);
    engine.trim(); // A race with an upload shows when that is waited for, and the engine's destructor would hide it.
  }
}

TEST(Training, AnUpdateWaitsForWeightsThatAreBeingRoundedFromItsMasters) {
  Config config = paging_config();
  config.offload_optimizer_device = Offload::None;
  config.mixed_precision = Precision::Bf16;
  const auto trained = [&](bool runs_between) {
    Engine engine(config);
    Stack model(20);
    Optimizer optimizer = engine.prepare(model, kAdamW);
    const at::Tensor input = model.input();
    engine.backward(model.loss());
    if (runs_between) {
      model.layers[16](input); // What it fetches ahead is still being rounded when the update starts.
    }
    optimizer.step();
    return flat(model, &engine);
  };
  EXPECT_TRUE(trained(true).equal(trained(false)));
}

TEST(Training, ARankMayHaveNoGradientAtAll) {
  Stack plain;
  auto reference = plain_adamw(plain);
  (plain.loss() / ranks()).backward();
  reference.step();

  Engine engine(paging_config());
  Stack model;
  Optimizer optimizer = engine.prepare(model, kAdamW);
  engine.backward(rank() == 0 ? model.loss() : at::zeros({}, engine.device()));
  optimizer.step();
  EXPECT_LT(largest_difference(flat(model, &engine), flat(plain)), kClose);
}

TEST(Training, AShortWindowStepsOnRequestAndZeroGradDiscardsOne) {
  for (Config config : some_placements()) {
    SCOPED_TRACE(describe(config));
    config.gradient_accumulation_steps = 3;
    Stack plain;
    auto reference = plain_adamw(plain);
    ((plain.loss(1) + plain.loss(2)) / 3).backward();
    reference.step();

    Engine engine(config);
    Stack model;
    Optimizer optimizer = engine.prepare(model, kAdamW);
    EXPECT_FALSE(optimizer.step_now());
    for (int micro_batch = 0; micro_batch < 3; ++micro_batch) {
      engine.backward(model.loss(7));
    }
    optimizer.zero_grad();
    for (const int seed : {1, 2}) {
      engine.backward(model.loss(seed));
      EXPECT_FALSE(optimizer.step());
      optimizer.zero_grad(); // As loops written for accelerate do.
    }
    EXPECT_TRUE(optimizer.step_now());
    EXPECT_LT(largest_difference(flat(model, &engine), flat(plain)), kClose);
  }
}

double plain_norm(const torch::nn::Module& module) {
  double sum = 0;
  for (const at::Tensor& parameter : module.parameters()) {
    sum += parameter.grad().square().sum().item<double>();
  }
  return std::sqrt(sum);
}

TEST(Training, TwoModelsHaveOneNormOrOneEach) {
  Stack plain_first(4, 32, 1);
  Stack plain_second(4, 32, 2);
  plain_second.forward(plain_first.forward(plain_first.input())).square().mean().backward();
  const double first_norm = plain_norm(plain_first);
  const double second_norm = plain_norm(plain_second);

  for (const bool together : {true, false}) {
    Engine engine(paging_config());
    Stack first(4, 32, 1);
    Stack second(4, 32, 2);
    std::vector<Optimizer> optimizers;
    if (together) {
      optimizers = {engine.prepare({{first}, {second}}, {{first.parameters(), kAdamW}, {second.parameters(), kAdamW}})};
    } else {
      optimizers = {engine.prepare(first, kAdamW), engine.prepare(second, kAdamW)};
    }
    engine.backward(second.forward(first.forward(first.input())).square().mean());
    const auto norms =
        together ? std::vector{std::hypot(first_norm, second_norm)} : std::vector{first_norm, second_norm};
    for (std::size_t index = 0; index < norms.size(); ++index) {
      EXPECT_NEAR(optimizers[index].step().value_or(StepResult{}).grad_norm, norms[index], 1e-5 * norms[index]);
    }
  }
}

TEST(Training, OptimizersWithLossesOfTheirOwnAccumulateApart) {
  Config config = paging_config();
  config.gradient_accumulation_steps = 2;
  Stack plain(4);
  plain.loss().backward();

  Engine engine(config);
  Stack first(4);
  Stack second(4);
  Optimizer of_first = engine.prepare(first, kAdamW);
  Optimizer of_second = engine.prepare(second, kAdamW);
  for (const bool last : {false, true}) {
    engine.backward(first.loss());
    EXPECT_NEAR(of_first.step().value_or(StepResult{}).grad_norm, last ? plain_norm(plain) : 0, 1e-4);
    engine.backward(second.loss());
    EXPECT_NEAR(of_second.step().value_or(StepResult{}).grad_norm, last ? plain_norm(plain) : 0, 1e-4);
  }
}

TEST(Training, AHealthyOptimizerDoesNotHideAHopelessOne) {
  Engine engine(paging_config());
  Stack healthy(1);
  Stack hopeless(1);
  std::array optimizers{engine.prepare(healthy, kAdamW), engine.prepare(hopeless, kAdamW)};
  const auto train = [&] {
    for (int step = 0; step < 12; ++step) {
      engine.backward(healthy.loss() + (hopeless.loss() * std::numeric_limits<double>::infinity()));
      optimizers[0].step();
      optimizers[1].step();
    }
  };
  EXPECT_THAT(train, ThrowsMessage<std::runtime_error>(HasSubstr("10 steps in a row")));
}

TEST(Training, AStepThatIsNotFiniteOnOneRankIsSkippedOnAll) {
  for (const Config& config : {placements(accelerator())[0], paging_config()}) {
    Engine engine(config);
    Stack model;
    Optimizer optimizer = engine.prepare(model, kAdamW);
    engine.backward(model.loss() * (rank() == ranks() - 1 ? std::numeric_limits<double>::quiet_NaN() : 1.0));
    EXPECT_TRUE(optimizer.step().value_or(StepResult{}).skipped);
    EXPECT_TRUE(flat(model, &engine).equal(flat(Stack())));
    engine.backward(model.loss());
    EXPECT_FALSE(optimizer.step().value_or(StepResult{.skipped = true}).skipped);
    EXPECT_TRUE(flat(model, &engine).isfinite().all().item<bool>());
  }
}

TEST(Training, Fp16FindsItsLossScaleOrStopsWithTheCause) {
  Config config = paging_config();
  config.mixed_precision = Precision::Fp16;
  Stack plain(2);
  (plain.loss() * 1000).backward();

  Engine engine(config);
  Stack model(2);
  Optimizer optimizer = engine.prepare(model, kAdamW);
  const auto step = [&](double factor) {
    engine.backward(model.loss() * factor);
    return optimizer.step().value_or(StepResult{});
  };
  int skipped = 0;
  StepResult result;
  while ((result = step(1000)).skipped) {
    ++skipped;
  }
  EXPECT_GT(skipped, 0);
  EXPECT_NEAR(result.grad_norm, plain_norm(plain), 1e-2 * plain_norm(plain));

  const auto hopeless = [&] {
    for (int attempt = 0; attempt < 30; ++attempt) {
      step(1e30);
    }
  };
  EXPECT_THAT(hopeless, ThrowsMessage<std::runtime_error>(HasSubstr("--mixed_precision bf16")));
}

TEST(Training, AWriteToAParameterIsKeptAndOtherElementsKeepTheirMasters) {
  for (Config config : some_placements()) {
    config.mixed_precision = Precision::Bf16;
    SCOPED_TRACE(describe(config));
    Engine engine(config);
    Stack frozen(8);
    Stack model(8);
    engine.manage(frozen);
    Optimizer optimizer = engine.prepare(model, kAdamW);
    engine.backward(model.loss());
    optimizer.step();
    for (Stack* stack : {&model, &frozen}) {
      const torch::NoGradGuard no_grad;
      const at::Tensor expected = engine.weights(*stack).at("1.weight").read();
      expected.narrow(0, 5, 20).fill_(0.25);
      engine.trim();
      if (rank() == 0) { // So it has the weight already, and serves the others' gather for their write.
        stack->layers[1]->weight.sum();
      }
      engine.barrier();
      stack->layers[1]->weight.narrow(0, 5, 20).fill_(0.25);
      stack->loss(); // Takes it off the device, where weights are paged.
      EXPECT_TRUE(engine.weights(*stack).at("1.weight").read().equal(expected));
      EXPECT_LT(largest_difference(stack->layers[1]->weight, expected), 2e-3);
      {
        const c10::AutoGradMode with_gradients(true);
        engine.backward(model.loss()); // Sends the write home.
      }
      EXPECT_TRUE(engine.weights(*stack).at("1.weight").read().equal(expected));
      EXPECT_LT(largest_difference(stack->layers[1]->weight, expected), 2e-3);
    }
  }
}

TEST(Training, OneRankMayWriteAloneAndTheOthersSeeItFromTheNextBackward) {
  for (const Config& config : some_placements()) {
    SCOPED_TRACE(describe(config));
    Engine engine(config);
    Stack model;
    Optimizer optimizer = engine.prepare(model, kAdamW);
    const at::Tensor weight = model.layers[2]->weight;
    const at::Tensor before = weight.detach().clone().cpu();
    const bool writer = rank() == ranks() - 1;
    if (writer) {
      weight.detach().add_(1);
    }
    engine.barrier();
    engine.trim();
    EXPECT_TRUE(weight.detach().clone().cpu().equal(writer ? before + 1 : before));
    engine.backward(model.loss());
    optimizer.zero_grad();
    EXPECT_TRUE(weight.detach().clone().cpu().equal(before + 1));
    EXPECT_TRUE(engine.weights(model).at("2.weight").read().equal(before + 1));
  }
}

TEST(Training, AWriteGoesHomeOnlyAfterTheTransfersOfEarlierWork) {
  Stack plain;
  const at::Tensor expected = plain.forward(plain.input());
  for (const Config& config : some_placements()) {
    SCOPED_TRACE(describe(config));
    Engine engine(config);
    Stack model;
    const Optimizer optimizer = engine.prepare(model, kAdamW);
    const at::Tensor input = model.input();
    const at::Tensor earlier = model.forward(input); // It is read last: waiting for the device here would hide races.
    if (rank() == 0) {
      model.layers[2]->weight.detach().add_(1);
    }
    engine.backward(model.forward(input).mean());
    EXPECT_TRUE(engine.weights(model).at("2.weight").read().equal(plain.layers[2]->weight + 1));
    EXPECT_LT(largest_difference(earlier, expected), kClose);
  }
}

TEST(Training, ClippingOneModelLeavesTheOtherAlone) {
  for (const Config& config : some_placements()) {
    SCOPED_TRACE(describe(config));
    torch::nn::Module plain;
    const auto plain_first = plain.register_module("first", std::make_shared<Stack>(3));
    const auto plain_second = plain.register_module("second", std::make_shared<Stack>(3, 32, 1));
    auto reference = plain_adamw(plain);
    (plain_first->loss() + plain_second->loss()).backward();
    const double norm = torch::nn::utils::clip_grad_norm_(plain_first->parameters(), 1e-3);
    reference.step();

    Engine engine(config);
    torch::nn::Module both;
    const auto first = both.register_module("first", std::make_shared<Stack>(3));
    const auto second = both.register_module("second", std::make_shared<Stack>(3, 32, 1));
    Optimizer optimizer = engine.prepare({{*first, {}}, {*second, {}}}, {{both.parameters(), kAdamW}});
    engine.backward(first->loss() + second->loss());
    EXPECT_THAT([&] { engine.clip_grad_norm({first->layers[0]->weight}, 1); },
                ThrowsMessage<InputError>(HasSubstr("whole models")));
    EXPECT_NEAR(engine.clip_grad_norm(first->parameters(), 1e-3), norm, 1e-5 * norm);
    optimizer.step();
    EXPECT_LT(largest_difference(flat(both, &engine), flat(plain)), kClose);
  }
}

TEST(Recompute, GivesAPlainCallsGradientsAndRandomState) {
  Engine engine(paging_config()); // For its device.
  const auto run = [&](bool recomputed) {
    auto model = std::make_shared<Stack>(3);
    model->to(engine.device());
    const auto block = [model](const std::vector<at::Tensor>& inputs) {
      return std::vector{at::dropout(model->forward(inputs[0]), 0.5, true), model->layers[0](inputs[1]), inputs[1] * 2};
    };
    torch::manual_seed(5);
    const std::vector inputs{model->input(1).requires_grad_(), model->input(2)};
    std::vector<at::Tensor> outputs = recomputed ? recompute(block, inputs) : block(inputs);
    EXPECT_FALSE(outputs[2].requires_grad());
    at::dropout(outputs[0], 0.5, true).square().sum().backward(); // The second output has no gradient.
    return at::cat(
        {inputs[0].grad().flatten(), model->layers[0]->weight.grad().flatten(), at::rand({8}, engine.device())});
  };
  EXPECT_TRUE(run(true).equal(run(false)));
}

TEST(Recompute, RefusesACapturedActivation) {
  Stack model(1);
  const at::Tensor activation = model.forward(model.input());
  const auto captures = [=](const std::vector<at::Tensor>& inputs) { return std::vector{inputs[0] * activation}; };
  EXPECT_THAT([&] { static_cast<void>(recompute(captures, {model.input()})); },
              ThrowsMessage<c10::Error>(HasSubstr("Pass that tensor as one of the inputs")));
}

} // namespace
} // namespace dt::testing
