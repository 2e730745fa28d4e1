#pragma once

// These are the keys of the checkpoints that the families were first published as, and that ComfyUI reads. One table
// serves reading, writing and kohya's LoRAs.

#include <cstdint>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "dt/weights.h"
#include "examples/diffusion/models/format.h"

namespace dt::examples {

/// The originals number their blocks straight through, so a key depends on these.
struct BlockCounts {
  std::int64_t layers_per_block = 0;
  std::int64_t levels = 0;
  /// Convolutions between the first and the last of a ControlNet's stem.
  std::int64_t stem_blocks = 0;
  std::set<std::int64_t> up_levels_with_attention;
};

enum class KeyChange : std::uint8_t { None, SwapHalves, Transpose, Convolution };

/// Says which tensor of the original holds a parameter.
struct KeyPlace {
  std::string key;
  /// This orders the parameters that share the key.
  int position = 0;
  KeyChange change = KeyChange::None;
};

struct KeyRename {
  std::string_view from;
  std::string_view to;
  int position = 0;
  KeyChange change = KeyChange::None;
};

/// A parameter's dotted name is consumed from the left.
class KeyName {
 public:
  explicit KeyName(std::string_view text) : rest_(text) {}

  bool take(std::string_view start);
  /// Takes the dot after the number too.
  std::int64_t number();
  /// Gives `head` and then what is left, whose start is changed by the first rule that fits.
  KeyPlace after(const std::string& head, std::initializer_list<KeyRename> rules = {});

 private:
  std::string_view rest_;
};

/// A scheme turns the names of diffusers or transformers into the original's keys.
using Scheme = KeyPlace (*)(KeyName name, const BlockCounts& counts);

KeyPlace same_keys(KeyName name, const BlockCounts& counts);
/// This covers ControlNets too.
KeyPlace unet_keys(KeyName name, const BlockCounts& counts);
KeyPlace vae_keys(KeyName name, const BlockCounts& counts);
KeyPlace open_clip_keys(KeyName name, const BlockCounts& counts);

/// Ties one tensor of the original to the parameters that it holds.
struct Link {
  std::string key;
  /// Holds the parameters that are its rows, in order.
  std::vector<diffusion::ParameterShape> members;
  KeyChange change = KeyChange::None;

  [[nodiscard]] std::vector<std::int64_t> shape() const;
};

[[nodiscard]] std::vector<Link> links_of(Scheme scheme, const std::vector<diffusion::ParameterShape>& parameters);

// None of these reads anything yet.

/// Sets the link's members in `weights`. `original` has the link's shape.
void split_original(const Link& link, const StoredTensor& original, Weights& weights);
[[nodiscard]] StoredTensor join_original(const Link& link, const Weights& weights);

/// Joins the parts along the first dimension, in the widest of their types.
[[nodiscard]] StoredTensor stacked(const std::vector<StoredTensor>& parts);
[[nodiscard]] StoredTensor halves_swapped(const StoredTensor& tensor);

} // namespace dt::examples
