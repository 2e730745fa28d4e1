#pragma once

#include <gmock/gmock.h>

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "tests/runtime/models.h"

namespace dt::testing {

/// Trains `model` under `frozen`, and returns the losses and then the masters.
inline at::Tensor train(Engine& engine, Stack& frozen, Stack& model, Optimizer& optimizer, int micro_batches = 3) {
  std::vector<at::Tensor> results;
  for (int batch = 0; batch < micro_batches; ++batch) {
    const at::Tensor loss = frozen.forward(model.forward(model.input(batch + (100 * rank())))).square().mean();
    engine.backward(loss);
    optimizer.step();
    results.push_back(loss.detach().view(1).cpu().to(at::kFloat));
  }
  results.push_back(flat(model, &engine));
  return at::cat(results);
}

class Disk : public ::testing::Test {
 protected:
  Disk() {
    std::string name = std::filesystem::temp_directory_path() / "dt-disk-XXXXXX";
    folder_ = mkdtemp(name.data());
  }
  ~Disk() override { std::filesystem::remove_all(folder_); }

  ModelOptions saved(const Stack& model, const std::string& name = "model", at::ScalarType dtype = at::kFloat) {
    Weights weights;
    for (const auto& item : model.named_parameters()) {
      weights.set(item.key(), StoredTensor::of(item.value().detach().to(dtype)));
    }
    weights.save(folder_ / (name + ".safetensors"));
    return {.weights = Weights::open(folder_ / (name + ".safetensors"))};
  }

  static Config in_files() {
    Config config = paging_config();
    config.frozen_host_memory = 0;
    return config;
  }

  [[nodiscard]] Config on_nvme(Config config = paging_config()) const {
    config.offload_optimizer_device = Offload::Nvme;
    config.nvme_path = folder_ / "nvme";
    return config;
  }

  std::filesystem::path folder_;
};

} // namespace dt::testing
