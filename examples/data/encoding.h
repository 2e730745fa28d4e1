#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "dt/engine.h"
#include "examples/data/cache.h"
#include "examples/support/console.h"

namespace dt::examples {

struct FrozenModel {
  torch::nn::Module& module;
  ModelOptions options;
};

/// How one kind of input becomes cache entries.
struct Encoding {
  /// What an input is called, such as "image".
  std::string noun;
  /// The same number on every rank, in the same order. Repeats are encoded once. An image's is ImageRef::key.
  std::vector<Digest> inputs;
  /// Given to the engine only if there is something to encode, and released afterwards.
  std::vector<FrozenModel> models;
  /// Makes an input ready on the CPU, by its place in `inputs`. Runs on several threads.
  std::function<Tensors(std::size_t)> prepare;
  /// From a batch of prepared inputs on the device to a batch of entries.
  std::function<Tensors(const Tensors&)> encode;
  /// Fit::encoder_batch.
  std::size_t batch_size = 1;
  /// Of a typical entry, to see whether the disk has room.
  std::int64_t entry_bytes = 0;
  /// For each input; only those of one size share a batch. Empty if all have the same shapes.
  std::vector<Size> sizes;
};

/// What an Encoding made of each of its inputs. Safe to use from several threads.
class Entries {
 public:
  /// By the input's place. In a rehearsal, zeros of the right shapes.
  [[nodiscard]] Tensors read(std::size_t place) const;

 private:
  friend class Encoder;
  Entries(Cache cache, const Encoding& encoding)
      : cache_(std::move(cache)), inputs_(encoding.inputs), sizes_(encoding.sizes) {}

  Cache cache_;
  std::vector<Digest> inputs_;
  std::vector<Size> sizes_;
  std::map<Size, Tensors> blanks_; // A rehearsal's.
};

/// Does the work that comes before training, shared among the ranks. Every call is collective.
class Encoder {
 public:
  Encoder(Engine& engine, Console& console, int threads) : engine_(engine), console_(console), threads_(threads) {}

  /// Encodes what the cache lacks, so that every rank finds every input there. A rehearsal leaves the cache alone, and
  /// encodes a batch of each size.
  [[nodiscard]] Entries encode(const Cache& cache, const Encoding& encoding) const;

 private:
  /// Places in an Encoding's inputs.
  using Batch = std::vector<std::size_t>;

  [[nodiscard]] std::vector<Batch> missing_batches(const Cache& cache, const Encoding& encoding) const;
  void fill(const Cache& cache, const Encoding& encoding, const std::vector<Batch>& batches) const;
  void write_batches(const Cache& cache, const Encoding& encoding, const std::vector<Batch>& batches,
                     std::size_t all_ranks_count) const;
  [[nodiscard]] std::map<Size, Tensors> rehearse(const Encoding& encoding) const;
  [[nodiscard]] std::vector<Tensors> run(const Encoding& encoding, const std::vector<Tensors>& prepared) const;

  Engine& engine_;
  Console& console_;
  int threads_;
};

} // namespace dt::examples
