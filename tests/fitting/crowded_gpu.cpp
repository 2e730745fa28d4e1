// usage: crowded_gpu OUTPUT_DIR WHEN KIB [FLAG...]
//
// Plans and trains a small network, while something that the plan cannot know of takes KIB of the GPU: before step
// WHEN, or with 0 before the phases are tried. With -1 the rehearsal throws, and with -2 it aborts. Prints each step's
// loss and norm. With a trainer's flags it runs the trainers' whole loop instead, checkpoints included.

#include <ATen/ops/empty.h>
#include <ATen/ops/mse_loss.h>
#include <fmt/format.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <boost/program_options/parsers.hpp>

#include <string>
#include <thread>
#include <tuple>

#include "dt/rehearsal.h"
#include "dt/run.h"
#include "examples/support/out_of_memory.h"
#include "examples/training/fitting.h"
#include "examples/training/loop.h"
#include "examples/training/steps.h"

namespace dt::examples {
namespace {

constexpr std::int64_t kWidth = 128;
constexpr std::int64_t kLayers = 24;
constexpr std::int64_t kTokens = 32;
constexpr std::int64_t kBatch = 4;
constexpr std::int64_t kSteps = 3;

class CrowdedTask final : public Task {
 public:
  CrowdedTask(Engine& engine, int when, std::int64_t bytes) : engine_(engine), when_(when), bytes_(bytes) {
    Noise noise(1);
    for (std::int64_t layer = 0; layer < kLayers; ++layer) {
      const torch::nn::Linear linear(torch::nn::LinearOptions(kWidth, kWidth).bias(false));
      linear->weight.set_data(noise.normal({kWidth, kWidth}).mul(0.02));
      layers_->push_back(linear);
    }
  }

  [[nodiscard]] std::vector<std::size_t> shape_classes() const override { return std::vector<std::size_t>(16); }
  [[nodiscard]] std::string name_of(std::size_t sample) const override { return std::to_string(sample); }
  void encode(const MemoryChoices& /*fit*/) override {
    const auto fail = [&] { TORCH_CHECK(!rehearsing() || when_ >= 0, "a fault of the rehearsal's own"); };
    if (when_ == -2) {
      std::thread(fail).join();
    }
    fail();
  }

  [[nodiscard]] Optimizer start(const AdamW& adamw, const MemoryChoices& /*fit*/) override {
    Optimizer optimizer = engine_.prepare(*layers_, adamw);
    intrude_before(0);
    return optimizer;
  }

  [[nodiscard]] Tensors example(const Draw& draw) const override {
    return {{"input", Noise(draw.seed).normal({kTokens, kWidth})}};
  }

  [[nodiscard]] at::Tensor loss(const Tensors& batch, std::int64_t step) const override {
    if (step > 1) {
      repeat_until_it_fits(engine_, [&] { intrude_before(step); }); // It may take the weight cache's room too.
    }
    at::Tensor state = batch.at("input");
    for (const auto& layer : *layers_) {
      state = state.add(layer->as<torch::nn::Linear>()->forward(state).tanh());
    }
    return at::mse_loss(state, batch.at("input").mul(0.5));
  }

  [[nodiscard]] std::vector<ValidationPrompt> validation_prompts() const override { return {}; }
  [[nodiscard]] std::int64_t sampling_steps() const override { return 0; }
  [[nodiscard]] at::Tensor sample(std::span<const ImageRequest> /*images*/, std::int64_t /*steps*/,
                                  const std::function<void()>& /*pause*/) const override {
    return {};
  }
  [[nodiscard]] at::Tensor decode(const at::Tensor& latents) const override { return latents; }
  [[nodiscard]] Weights trained_weights() const override { return engine_.weights(*layers_); }
  [[nodiscard]] Traits traits() const override { return {}; }
  [[nodiscard]] std::int64_t result_bytes(std::int64_t /*trained_elements*/) const override { return 0; }
  void save(const std::filesystem::path& /*folder*/) const override {}
  void export_to(const std::filesystem::path& /*file*/) const override {}
  [[nodiscard]] std::string what_opens(const std::string& /*file*/) const override { return ""; }

  void intrude_before(std::int64_t step) const {
    if (step == when_ && !rehearsing() && !intruder_.defined()) {
      intruder_ = at::empty({bytes_}, at::dtype(at::kByte).device(engine_.device()));
    }
  }

 private:
  Engine& engine_;
  int when_;
  std::int64_t bytes_;
  torch::nn::ModuleList layers_;
  mutable at::Tensor intruder_;
};

Flags parse_flags(const std::vector<std::string>& words) {
  namespace po = boost::program_options;
  po::options_description all;
  FlagGroup("Result").text("output_dir", "DIR", nullptr, "").add_to(all);
  describe_training_flags(all);
  po::variables_map values;
  po::store(po::command_line_parser(words).options(all).run(), values);
  return Flags(values);
}

void run_crowded(const std::vector<std::string>& arguments) {
  std::optional<CrowdedTask> task;
  Engine engine;
  task.emplace(engine, std::stoi(arguments.at(1)), std::stoll(arguments.at(2)) << 10);
  Console console(engine.rank());
  const TrainingOptions options{.output_dir = arguments.at(0),
                                .batch_size = kBatch,
                                .micro_batch = kBatch,
                                .steps = kSteps,
                                .optimizer = {.eps = 1e-4}};
  if (arguments.size() > 3) {
    Flags flags = parse_flags({arguments.begin() + 3, arguments.end()});
    Checkpoints checkpoints(engine, flags, console);
    std::ignore = train(engine, *task, options, checkpoints, console);
    return;
  }
  SampleOrder order(task->shape_classes(), kBatch * engine.world_size() * engine.config().gradient_accumulation_steps,
                    0);

  Fitting fitting(engine, *task, options, console, {});
  Optimizer optimizer = fitting.start(options.optimizer);
  Steps steps(engine, *task, order, fitting.fit(), {.last = kSteps}, 1);
  for (std::int64_t step = 1; step <= kSteps; ++step) {
    task->intrude_before(step);
    const StepMetrics metrics = steps.take(optimizer);
    console.say(fmt::format("step {} {}", metrics.loss, metrics.grad_norm));
  }
}

} // namespace
} // namespace dt::examples

int main(int argc, char** argv) {
  return dt::run([&] { dt::examples::run_crowded({argv + 1, argv + argc}); });
}
