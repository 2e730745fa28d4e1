#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "examples/diffusion/pipeline.h"
#include "examples/train_dreambooth/options.h"

namespace dt::examples {

/// Holds the images of prior preservation: those that their folder holds, and the rest, which the untrained model
/// draws.
class ClassImages {
 public:
  /// Lists the folder. Throws InputError.
  ClassImages(const RunContext& run, PriorOptions options, Problems& problems, Notes& notes);

  /// The records have their caption. Before generate(), only images that exist have one, and the caller must check
  /// those.
  [[nodiscard]] std::vector<Record>& records() { return records_; }

  /// Collective. The ranks share out what is missing. A rehearsal draws one batch, and makes up the records.
  void generate(const MemoryChoices& fit);

 private:
  struct Missing {
    std::filesystem::path file;
    std::uint64_t seed = 0;
  };

  void list(Problems& problems, Notes& notes);
  void draw(const std::vector<Missing>& images, std::size_t all_ranks_count, const MemoryChoices& fit) const;

  RunContext run_;
  PriorOptions options_;
  std::vector<Record> records_;
  std::vector<Missing> missing_;
  std::int64_t steps_ = 0;
  // It has models of its own, since those that train may have adapters and added tokens.
  std::optional<Pipeline> pipeline_;
  std::size_t caption_ = 0;
};

} // namespace dt::examples
