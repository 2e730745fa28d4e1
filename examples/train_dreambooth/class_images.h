#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "examples/diffusion/pipeline.h"
#include "examples/train_dreambooth/options.h"

namespace dt::examples {

/// The images of prior preservation: those that their folder holds, and the rest, which the untrained model draws.
class ClassImages {
 public:
  /// Lists the folder. `source` and `shared` outlive it. Throws InputError.
  ClassImages(const ModelSource& source, const DiffusionOptions& shared, PriorOptions options, Engine& engine,
              Console& console, Problems& problems);

  /// With their caption. Before generate(), only those that exist; they are then the caller's to check.
  [[nodiscard]] std::vector<Record>& records() { return records_; }

  /// Collective. The ranks share out what is missing. A rehearsal draws one batch, and makes up the records.
  void generate(const Fit& fit);

 private:
  struct Missing {
    std::filesystem::path file;
    std::uint64_t seed = 0;
  };

  void list(Problems& problems);
  void draw(const std::vector<Missing>& pictures, std::size_t all_ranks_count, const Fit& fit) const;

  const DiffusionOptions& shared_;
  PriorOptions options_;
  Engine& engine_;
  Console& console_;
  std::vector<Record> records_;
  std::vector<Missing> missing_;
  std::int64_t steps_ = 0;
  std::optional<Pipeline> pipeline_; // Models of its own: those that train may have adapters and added tokens.
  std::size_t caption_ = 0;
};

} // namespace dt::examples
