#pragma once

// The keys of the checkpoints that the families were first published as, and that ComfyUI reads. One table serves
// reading, writing and kohya's LoRAs.

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/models/format.h"

namespace dt::examples {

/// `Unet` covers ControlNets. With `Same`, the keys are those of diffusers or transformers.
enum class Scheme : std::uint8_t { Same, Unet, Vae, OpenClip, Flux };

/// The originals number their blocks straight through, so a key depends on these.
struct BlockCounts {
  std::int64_t layers_per_block = 0;
  std::int64_t levels = 0;
  /// Convolutions between the first and the last of a ControlNet's stem.
  std::int64_t stem_blocks = 0;
  std::set<std::int64_t> up_levels_with_attention;
};

/// One tensor of the original.
struct Link {
  enum class Change : std::uint8_t { None, SwapHalves, Transpose, Convolution };

  std::string key;
  /// The parameters that are its rows, in order.
  std::vector<diffusion::ParameterShape> members;
  Change change = Change::None;

  [[nodiscard]] std::vector<std::int64_t> shape() const;
};

/// The key of the tensor that holds the parameter, perhaps with others.
[[nodiscard]] std::string original_key(Scheme scheme, const std::string& name, const BlockCounts& counts);

[[nodiscard]] std::vector<Link> links_of(Scheme scheme, const std::vector<diffusion::ParameterShape>& parameters);

// None of these reads anything yet.

/// Sets the link's members in `weights`. `original` has the link's shape.
void split_original(const Link& link, const StoredTensor& original, Weights& weights);
[[nodiscard]] StoredTensor join_original(const Link& link, const Weights& weights);

/// One after another along the first dimension, in the widest of their types.
[[nodiscard]] StoredTensor stacked(const std::vector<StoredTensor>& parts);
[[nodiscard]] StoredTensor halves_swapped(const StoredTensor& tensor);

} // namespace dt::examples
