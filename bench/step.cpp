// Trains a FLUX with random weights on random tokens, and prints each step's time and loss, and the peak memory.
//
//   dt_launch --num_processes 2 [RUNTIME_FLAGS] build/bin/bench_step [--help]

#include <dt/empty.h>
#include <dt/engine.h>
#include <dt/errors.h>
#include <dt/run.h>
#include <fmt/format.h>

#include <boost/program_options.hpp>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>

#include "examples/diffusion/models/flux.h"
#include "examples/diffusion/models/layers.h"
#include "runtime/setup.h"

namespace {

namespace po = boost::program_options;
using dt::diffusion::FluxTransformer;

/// So few that the loss soon falls, which it does alike only if the updates are alike.
constexpr std::int64_t kBatches = 4;
constexpr double kLearningRate = 1e-4;
constexpr double kMaxGradNorm = 1;

struct Options {
  dt::diffusion::FluxOptions model{
      .num_layers = 3, .num_single_layers = 6, .num_attention_heads = 6, .joint_attention_dim = 1024};
  std::int64_t side = 8;
  std::int64_t text_tokens = 32;
  std::int64_t steps = 8;
  bool recompute = false;
  bool bare = false;
  bool no_shortcuts = false;
  bool json = false;
  std::string save;
};

/// Nothing after --help.
std::optional<Options> parse(int argc, char** argv) try {
  Options options;
  po::options_description flags("bench_step computes in bf16, unless --mixed_precision says otherwise");
  const auto count = [&](const char* name, std::int64_t& value, const char* meaning) {
    flags.add_options()(name, po::value(&value)->default_value(value)->notifier([name](std::int64_t given) {
      if (given < 1) {
        throw po::error(fmt::format("--{} must be at least 1", name));
      }
    }),
                        meaning);
  };
  count("steps", options.steps, "optimizer steps");
  count("heads", options.model.num_attention_heads, "of 128 channels each");
  count("double_blocks", options.model.num_layers, "");
  count("single_blocks", options.model.num_single_layers, "");
  count("side", options.side, "a rank's image tokens are its square");
  count("text_tokens", options.text_tokens, "of each rank");
  flags.add_options()("recompute", po::bool_switch(&options.recompute), "run each block again in backward");
  flags.add_options()("bare", po::bool_switch(&options.bare), "forward and backward alone, outside the engine");
  flags.add_options()("no_shortcuts", po::bool_switch(&options.no_shortcuts), "page and gather on the CPU too");
  flags.add_options()("json", po::bool_switch(&options.json), "print a JSON object for each step");
  flags.add_options()("save", po::value(&options.save), "write the model and data to this folder, and do not train");
  flags.add_options()("help", "");
  po::variables_map values;
  po::store(po::command_line_parser(argc, argv).options(flags).positional({}).run(), values);
  po::notify(values);
  if (values.contains("help")) {
    std::cout << flags;
    return std::nullopt;
  }
  return options;
} catch (const po::error& error) {
  throw dt::InputError(fmt::format("{}. See bench_step --help.", error.what()));
}

/// Values that bf16 holds exactly, so that every runtime starts from the same masters.
dt::StoredTensor random_tensor(const std::string& name, const std::vector<std::int64_t>& shape, double low,
                               double high) {
  const auto draw = [=] {
    return at::empty(shape, at::kBFloat16).uniform_(low, high, dt::diffusion::generator_for(0, name));
  };
  return {shape, at::kBFloat16, draw, "random values"};
}

dt::Weights random_weights(const FluxTransformer& model) {
  dt::Weights weights;
  for (const auto& [name, shape] : model.parameter_shapes()) {
    const double middle = shape.size() == 1 && name.ends_with("weight") ? 1 : 0;
    const double reach = 1 / std::sqrt(static_cast<double>(shape.back()));
    weights.set(name, random_tensor(name, shape, middle - reach, middle + reach));
  }
  return weights;
}

dt::Weights random_batches(const Options& options) {
  const std::int64_t tokens = options.side * options.side;
  dt::Weights batches;
  for (const auto& [name, shape] : std::map<std::string, std::vector<std::int64_t>>{
           {"image", {kBatches, tokens, options.model.in_channels}},
           {"target", {kBatches, tokens, options.model.in_channels}},
           {"text", {kBatches, options.text_tokens, options.model.joint_attention_dim}},
           {"pooled", {kBatches, options.model.pooled_projection_dim}}}) {
    batches.set(name, random_tensor(name, shape, -1, 1));
  }
  batches.set("timestep", random_tensor("timestep", {kBatches}, 0, 1));
  batches.set("image_ids",
              dt::StoredTensor::of(dt::diffusion::image_ids(2 * options.side, 2 * options.side, at::kCPU)));
  return batches;
}

/// A field of one of the kernel's reports on this process.
double own_bytes(const char* file, const std::string& field) {
  std::ifstream lines(std::string("/proc/self/") + file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(field + ":")) {
      return std::stod(line.substr(field.size() + 1)) * 1024;
    }
  }
  return 0;
}

/// Without code and mapped files. Memory that ranks share counts in equal parts.
double peak_host_bytes() {
  return own_bytes("status", "VmHWM") - own_bytes("status", "RssFile") - own_bytes("status", "RssShmem") +
         own_bytes("smaps_rollup", "Pss_Shmem");
}

std::int64_t total(const std::map<std::string, std::int64_t>& holdings) {
  std::int64_t sum = 0;
  for (const auto& [name, bytes] : holdings) {
    sum += bytes;
  }
  return sum;
}

void fill(const FluxTransformer& model, const dt::Weights& weights, const dt::Engine& engine) {
  for (const auto& item : model.module().named_parameters()) {
    item.value().set_data(weights.at(item.key()).read().to(engine.device(), engine.dtype()));
  }
}

FluxTransformer build(const Options& options) {
  const dt::BuildEmpty empty;
  return FluxTransformer(options.model);
}

class WithoutShortcuts final : public dt::runtime::Platform {
 public:
  [[nodiscard]] dt::offload::Backend open_backend(const dt::Config& config, dt::comm::World& world) const override {
    dt::offload::Backend backend = Platform::open_backend(config, world);
    backend.works_in_place = false;
    return backend;
  }
};

void train(const Options& options) {
  if (options.no_shortcuts) {
    dt::runtime::platform_chooser() = []() -> std::unique_ptr<dt::runtime::Platform> {
      return std::make_unique<WithoutShortcuts>();
    };
  }
  dt::Config config = dt::Config::from_environment();
  if (std::getenv("DT_MIXED_PRECISION") == nullptr) {
    config.mixed_precision = dt::Precision::Bf16;
  }
  const FluxTransformer model = options.bare ? FluxTransformer(options.model) : build(options);
  model.set_recompute(options.recompute);
  const dt::Weights weights = random_weights(model);
  const double idle_bytes = own_bytes("status", "RssAnon");
  dt::Engine engine(config);
  std::optional<dt::Optimizer> optimizer;
  if (options.bare) {
    fill(model, weights, engine);
  } else {
    optimizer = engine.prepare(model.module(), {.lr = kLearningRate}, {.weights = weights});
    optimizer->set_max_grad_norm(kMaxGradNorm);
  }
  std::int64_t parameters = 0;
  for (const at::Tensor& parameter : model.module().parameters()) {
    parameters += parameter.numel();
  }
  std::map<std::string, at::Tensor> data;
  const dt::Weights batches = random_batches(options);
  for (const std::string& name : batches.names()) {
    data[name] = batches.at(name).read().to(engine.device());
  }
  std::int64_t turn = engine.rank();
  const auto next_loss = [&] {
    const auto part = [&, index = turn++ % kBatches](const char* name) { return data.at(name).narrow(0, index, 1); };
    const at::Tensor velocity = model.forward({.image = part("image"),
                                               .image_ids = data.at("image_ids"),
                                               .text = part("text"),
                                               .pooled = part("pooled"),
                                               .timestep = part("timestep")});
    return at::mse_loss(velocity.to(at::kFloat), part("target").to(at::kFloat));
  };

  for (std::int64_t step = 1; step <= options.steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    at::Tensor loss;
    std::optional<dt::StepResult> result;
    while (!result) {
      loss = next_loss();
      if (optimizer) {
        engine.backward(loss);
        result = optimizer->step();
      } else {
        loss.backward();
        model.module().zero_grad();
        result.emplace();
      }
    }
    const auto value = loss.item<double>();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    if (engine.rank() == 0 && options.json) {
      const dt::MemoryReport report = engine.memory();
      fmt::print(R"({{"loss": {}, "grad_norm": {}, "parameters": {}, "idle_bytes": {}, "held_bytes": {}, )"
                 R"("peak_device_bytes": {}}})"
                 "\n",
                 value, result->grad_norm, parameters, idle_bytes, total(report.device) + total(report.host),
                 report.peak_device_bytes.value_or(0));
    } else if (engine.rank() == 0) {
      fmt::print("step {}: {:.3f} s, rank 0's loss {:.5f}, gradient norm {:.4f}\n", step, elapsed.count(), value,
                 result->grad_norm);
    }
    std::fflush(stdout);
  }
  const double peak = engine.all_reduce({peak_host_bytes() - idle_bytes}, dt::Reduction::Max)[0];
  if (engine.rank() == 0 && !options.json && !options.bare) {
    fmt::print("{:.1f} M parameters. A rank's host memory grew by at most {:.0f} MiB, or {:.2f} bytes for each.\n",
               static_cast<double>(parameters) / 1e6, peak / (1 << 20), peak / static_cast<double>(parameters));
    for (const dt::MemoryReport report = engine.memory(); const auto* tier : {&report.device, &report.host}) {
      for (const auto& [name, bytes] : *tier) {
        fmt::print("  {:<7}{:<24}{:>6} MiB\n", tier == &report.host ? "host" : "device", name, bytes >> 20);
      }
    }
  }
}

} // namespace

int main(int argc, char** argv) {
  return dt::run([&] {
    const std::optional<Options> options = parse(argc, argv);
    if (options && !options->save.empty()) {
      const FluxTransformer model = build(*options);
      model.save(options->save, random_weights(model));
      random_batches(*options).save(std::filesystem::path(options->save) / "batches.safetensors");
    } else if (options) {
      train(*options);
    }
  });
}
