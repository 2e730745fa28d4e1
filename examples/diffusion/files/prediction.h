#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "dt/weights.h"

namespace dt::examples {

/// This is one statement of what a UNet predicts.
struct PredictionMark {
  /// It is "epsilon" or "v_prediction", or any other word that a file has.
  std::string type;
  /// This says where the statement stands, for messages.
  std::string source;
};

/// Finds the marks that other programs leave in a single file, and in NAME.yaml beside it.
[[nodiscard]] std::vector<PredictionMark> prediction_marks(const std::filesystem::path& path, const Weights& file);

/// Gives the first of the `marks`, which may not be empty. Throws InputError unless all name one type that dt trains.
[[nodiscard]] PredictionMark agreed_mark(const std::vector<PredictionMark>& marks);

/// Lists where the `marks` stand, and what each says.
[[nodiscard]] std::string list_marks(const std::vector<PredictionMark>& marks);

} // namespace dt::examples
