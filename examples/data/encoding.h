#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "dt/engine.h"
#include "examples/data/cache.h"
#include "examples/support/console.h"

namespace dt::examples {

struct FrozenModel {
  torch::nn::Module& module;
  ModelOptions options;
};

/// This says how one kind of input becomes cache entries.
struct Encoding {
  /// This says what an input is called, such as "image".
  std::string noun;
  /// Every rank has the same number of inputs, in the same order. Repeats are encoded once. An image's is
  /// ImageRef::key.
  std::vector<Digest> inputs;
  /// They go to the engine only if there is something to encode, and are released afterwards.
  std::vector<FrozenModel> models;
  /// Makes an input ready on the CPU, by its place in `inputs`. Runs on several threads.
  std::function<Tensors(std::size_t)> prepare;
  /// Maps a batch of prepared inputs on the device to a batch of entries.
  std::function<Tensors(const Tensors&)> encode;
  /// This is MemoryChoices::encoder_batch.
  std::size_t batch_size = 1;
  /// The size of a typical entry shows whether the disk has room.
  std::int64_t entry_bytes = 0;
  /// Only inputs of one size share a batch. The list is empty if all have the same shapes.
  std::vector<Size> sizes;
};

/// Gives what an Encoding made of an input, by its place. In a rehearsal that is zeros of the right shapes. It is safe
/// to call from several threads.
using Entries = std::function<Tensors(std::size_t place)>;

/// Collective. The ranks share out what the cache lacks, so that every rank then finds every input there. A rehearsal
/// leaves the cache alone, and encodes a batch of each size.
[[nodiscard]] Entries encode_all(Engine& engine, Console& console, const Cache& cache, const Encoding& encoding,
                                 int threads);

} // namespace dt::examples
