// Taking models over and giving them up, and what the engine says to misuse and to failure.

#include <dt/empty.h>
#include <dt/errors.h>
#include <dt/resident.h>
#include <gmock/gmock.h>

#include <chrono>
#include <thread>

#include "comm/errors.h"
#include "tests/runtime/models.h"

namespace dt::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Weights weights_of(const torch::nn::Module& module) {
  Weights weights;
  for (const auto& item : module.named_parameters()) {
    weights.set(item.key(), StoredTensor::of(item.value().detach()));
  }
  return weights;
}

std::shared_ptr<Stack> empty_stack() {
  const BuildEmpty empty;
  return std::make_shared<Stack>();
}

TEST(Engine, FillsAnEmptyModelFromWeights) {
  Stack plain(10, 32, 3);
  for (const Config& config : placements(accelerator())) {
    const auto model = empty_stack();
    EXPECT_EQ(model->layers[0]->weight.storage().data(), nullptr);
    Engine engine(config);
    engine.manage(*model, {.weights = weights_of(plain)});
    EXPECT_LT(largest_difference(model->forward(model->input()), plain.forward(plain.input())), 1e-5);
    EXPECT_FALSE(model->layers[0]->weight.requires_grad());
  }
}

TEST(Engine, AnEmptyParameterIsAnErrorUntilItIsOverwritten) {
  const auto model = empty_stack();
  EXPECT_THAT([&] { model->loss(); }, ThrowsMessage<c10::Error>(HasSubstr("dt::BuildEmpty")));
  Engine engine(paging_config());
  EXPECT_THAT([&] { engine.manage(*model); }, ThrowsMessage<InputError>(HasSubstr("0.weight is empty")));
  const torch::NoGradGuard no_grad;
  EXPECT_EQ(model->layers[0]->bias.fill_(2).sum().item<double>(), 64);
}

TEST(Engine, NamesAMissingOrMisshapenWeightAndStaysUsable) {
  Engine engine(paging_config());
  Stack model;
  EXPECT_THAT([&] { engine.manage(model, {.weights = weights_of(Stack(9))}); },
              ThrowsMessage<InputError>(HasSubstr("9.weight")));
  EXPECT_THAT([&] { engine.manage(model, {.weights = weights_of(Stack(10, 16))}); },
              ThrowsMessage<InputError>(AllOf(HasSubstr("0.weight"), HasSubstr("[16, 16]"), HasSubstr("[32, 32]"))));
  engine.manage(model);
  EXPECT_TRUE(flat(model, &engine).equal(flat(Stack())));
}

TEST(Engine, AModelMayHaveItsOwnTypeAndBuffersFollowIt) {
  Config config = paging_config();
  config.mixed_precision = Precision::Fp16;
  Engine engine(config);
  Stack model;
  const at::Tensor table = model.register_buffer("table", at::full({3}, 1.0 + rank()));
  const at::Tensor counter = model.register_buffer("counter", at::ones({}, at::kLong));
  engine.manage(model, {.dtype = at::kBFloat16});
  EXPECT_EQ(model.forward(model.input()).scalar_type(), at::kBFloat16);
  EXPECT_EQ(table.scalar_type(), at::kBFloat16);
  EXPECT_EQ(counter.device(), engine.device());
  EXPECT_TRUE(engine.weights(model).at("table").read().equal(at::ones({3})));
  EXPECT_EQ(engine.weights(model).at("counter").read().scalar_type(), at::kLong);
}

TEST(Engine, ReleasesOneModelAndKeepsTheOthers) {
  Config config = paging_config();
  config.offload_param_device = Offload::None;
  Engine engine(config);
  Stack kept;
  engine.manage(kept);
  const MemoryReport before = engine.memory();
  Stack encoder(20, 64);
  engine.manage(encoder);
  encoder.loss();
  engine.release(encoder);

  EXPECT_EQ(engine.memory().device, before.device);
  EXPECT_THAT([&] { encoder.loss(); }, ThrowsMessage<c10::Error>(HasSubstr("released")));
  EXPECT_THROW(engine.release(encoder), InputError);
  EXPECT_NEAR(kept.loss().item<double>(), Stack().loss().item<double>(), 1e-5);
}

TEST(Engine, ReleasingATrainedModelEndsItsOptimizerAlone) {
  Engine engine(paging_config());
  Stack ended;
  Stack kept;
  Optimizer old = engine.prepare(ended, {});
  Optimizer optimizer = engine.prepare(kept, {});
  engine.backward(ended.loss());
  old.step();
  engine.release(ended);
  EXPECT_THAT([&] { old.step(); }, ThrowsMessage<InputError>(HasSubstr("has ended")));
  engine.backward(kept.loss());
  EXPECT_GT(optimizer.step().value_or(StepResult{}).grad_norm, 0);
}

TEST(Engine, OneRankManagesAModelAloneBetweenTheOthersCalls) {
  for (const Config& config : placements(accelerator())) {
    SCOPED_TRACE(describe(config));
    Engine engine(config);
    Stack first;
    Optimizer optimizer = engine.prepare(first, {});
    Stack own(10, 32, 7);
    if (rank() == ranks() - 1) {
      engine.manage(own, {.alone = true});
      own.layers[0]->bias.add_(1);
    }
    Stack second;
    engine.manage(second);
    engine.backward(first.loss() + second.loss());
    optimizer.step();
    if (rank() == ranks() - 1) {
      Stack plain(10, 32, 7);
      plain.layers[0]->bias.detach().add_(1);
      EXPECT_NEAR(own.loss().item<double>(), plain.loss().item<double>(), 1e-5);
      engine.release(own);
    }
    EXPECT_NEAR(second.loss().item<double>(), Stack().loss().item<double>(), 1e-5);
  }
}

TEST(Engine, GathersTensorsByRank) {
  Engine engine(paging_config());
  const at::Tensor all = engine.all_gather(at::full({2, 3}, rank(), at::kLong).to(engine.device()).t());
  EXPECT_EQ(all.device(), engine.device());
  EXPECT_TRUE(all.cpu().equal(at::arange(ranks()).view({-1, 1, 1}).expand({-1, 3, 2})));
}

TEST(Engine, AGuardKeepsAWeightReadableThroughItsPointer) {
  Config config = paging_config();
  config.device = DeviceKind::Cpu;
  Engine engine(config);
  Stack model(20);
  const auto first = model.layers[0]->weight[0][0].item<float>();
  Optimizer optimizer = engine.prepare(model, {});
  const at::Tensor weight = model.layers[0]->weight;
  EXPECT_THAT([&] { static_cast<void>(weight.data_ptr()); }, ThrowsMessage<c10::Error>(HasSubstr("ResidentGuard")));

  const ResidentGuard guard(weight);
  const float* pointer = weight.const_data_ptr<float>();
  engine.backward(model.loss());
  EXPECT_EQ(*pointer, first);
  EXPECT_THAT([&] { optimizer.step(); }, ThrowsMessage<InputError>(HasSubstr("ResidentGuard")));
}

TEST(Engine, TorchSaveGivesTheRightFileOrNamesTheRemedy) {
  const auto saved = [](const Stack& model) {
    std::stringstream file;
    torch::serialize::OutputArchive archive;
    model.save(archive);
    archive.save_to(file);
    torch::serialize::InputArchive reading;
    reading.load_from(file, at::kCPU);
    Stack loaded(10, 32, 1);
    loaded.load(reading);
    return flat(loaded);
  };
  for (const DeviceKind device : {DeviceKind::Cpu, accelerator()}) {
    for (const Config& config : placements(device)) {
      Engine engine(config);
      Stack model;
      Optimizer optimizer = engine.prepare(model, {});
      engine.backward(model.loss());
      optimizer.step();
      EXPECT_THAT([&] { saved(model); }, ThrowsMessage<c10::Error>(HasSubstr("engine.weights"))) << describe(config);
      static_cast<void>(model.loss()); // Now some weights are present, or all.
      try {
        EXPECT_TRUE(saved(model).equal(flat(model, &engine))) << describe(config);
      } catch (const c10::Error& error) {
        EXPECT_THAT(error.what(), HasSubstr("engine.weights")) << describe(config);
      }
    }
  }
}

TEST(Engine, ExplainsMisuse) {
  Stack model;
  std::optional<Optimizer> optimizer;
  {
    Engine engine(paging_config());
    EXPECT_THAT([&] { engine.backward(model.loss()); }, ThrowsMessage<InputError>(HasSubstr("prepare")));
    EXPECT_THAT([&] { static_cast<void>(engine.prepare(model, {.beta1 = 1})); },
                ThrowsMessage<InputError>(HasSubstr("beta1")));
    EXPECT_THAT([&] { static_cast<void>(engine.prepare({{model}}, {{Stack().parameters(), {}}})); },
                ThrowsMessage<InputError>(HasSubstr("no parameter of the models")));
    optimizer = engine.prepare(model, {});
    EXPECT_THAT([&] { static_cast<void>(engine.prepare(model, {})); },
                ThrowsMessage<InputError>(HasSubstr("already belongs")));
    EXPECT_THAT([&] { model.loss().backward(); }, ThrowsMessage<InputError>(HasSubstr("engine.backward")));
    EXPECT_THAT([&] { engine.backward(model.loss().detach()); }, ThrowsMessage<InputError>(HasSubstr("not depend")));
    engine.backward(model.loss());
    model.layers[0]->bias.set_data(at::zeros({32}, engine.device()));
    EXPECT_THAT([&] { optimizer->step(); }, ThrowsMessage<InputError>(HasSubstr("set_data")));
  }
  EXPECT_THAT([&] { optimizer->step(); }, ThrowsMessage<InputError>(HasSubstr("engine is gone")));
  EXPECT_THAT([&] { model.loss(); }, ThrowsMessage<c10::Error>(HasSubstr("is gone")));
}

class SeveralRanks : public ::testing::Test {
 protected:
  void SetUp() override {
    if (ranks() == 1) {
      GTEST_SKIP() << "one rank has no peer to disagree with";
    }
  }
};

TEST_F(SeveralRanks, OneRunsAModelWhileTheOthersAreBusyElsewhere) {
  Config config = paging_config();
  config.offload_param_device = Offload::None;
  Engine engine(config);
  Stack model;
  engine.manage(model);
  if (rank() == 1) {
    EXPECT_NEAR(model.loss().item<double>(), Stack().loss().item<double>(), 1e-5);
  } else {
    std::this_thread::sleep_for(std::chrono::milliseconds(300));
  }
}

TEST_F(SeveralRanks, DifferentCollectiveCallsStopAllWithBothNames) {
  Engine engine(paging_config());
  Stack model;
  static_cast<void>(engine.prepare(model, {}));
  const at::Tensor loss = model.loss();
  EXPECT_THAT([&] { rank() == 0 ? engine.barrier() : engine.backward(loss); },
              ThrowsMessage<std::logic_error>(HasSubstr("rank 0 is at a barrier while rank 1 is at backward")));
}

TEST_F(SeveralRanks, DifferentConfigurationsOrModelsAreRefused) {
  Config config = paging_config();
  config.zero_stage = rank() == 0 ? 3 : 2;
  EXPECT_THAT([&] { const Engine engine(config); }, ThrowsMessage<std::logic_error>(HasSubstr("stage 2")));
  Engine engine(paging_config());
  Stack model(10 + rank());
  EXPECT_THAT([&] { engine.manage(model); }, ThrowsMessage<std::logic_error>(HasSubstr("22 parameters")));
}

TEST_F(SeveralRanks, AnExceptionOnOneEndsTheOthersWaits) {
  for (const int failing : {0, 1}) {
    const auto train = [&] {
      Engine engine(paging_config());
      Stack model;
      Optimizer optimizer = engine.prepare(model, {});
      for (int step = 0; step < 5; ++step) {
        const at::Tensor loss = model.loss();
        if (step == 2 && rank() == failing) {
          throw std::out_of_range("the data ran out");
        }
        engine.backward(loss);
        optimizer.step();
      }
    };
    if (rank() == failing) {
      EXPECT_THROW(train(), std::out_of_range);
    } else {
      EXPECT_THAT(train, ThrowsMessage<comm::PeerFailure>(HasSubstr("rank " + std::to_string(failing))));
    }
  }
}

} // namespace
} // namespace dt::testing
