#include "examples/data/encoding.h"

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <unordered_set>

#include "base/files.h"
#include "base/text.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/data/ranks.h"
#include "examples/support/out_of_memory.h"
#include "examples/support/read_ahead.h"

namespace dt::examples {
namespace {

// A rehearsal encodes a full batch of this many of the largest sizes. One input shows the shapes of each other size.
constexpr std::size_t kSizesRehearsedInFull = 3;

Size size_of(const std::vector<Size>& sizes, std::size_t place) {
  return sizes.empty() ? Size{} : sizes.at(place);
}

/// Gives the place of each input's first occurrence.
std::vector<std::size_t> distinct_places(const Encoding& encoding) {
  std::unordered_set<std::string_view> seen;
  std::vector<std::size_t> places;
  for (std::size_t i = 0; i < encoding.inputs.size(); ++i) {
    if (seen.insert(encoding.inputs[i]).second) {
      places.push_back(i);
    }
  }
  return places;
}

std::map<Size, std::vector<std::size_t>> by_size(const Encoding& encoding, const std::vector<std::size_t>& places) {
  std::map<Size, std::vector<std::size_t>> groups;
  for (const std::size_t place : places) {
    groups[size_of(encoding.sizes, place)].push_back(place);
  }
  return groups;
}

std::size_t count_in(const std::vector<std::vector<std::size_t>>& batches) {
  std::size_t count = 0;
  for (const auto& batch : batches) {
    count += batch.size();
  }
  return count;
}

void check_space(const Cache& cache, const Encoding& encoding, std::size_t count) {
  make_writable_folder(cache.folder(), "--cache_dir");
  const auto needed = static_cast<std::int64_t>(count) * encoding.entry_bytes;
  const auto space = std::filesystem::space(cache.folder());
  // Some network file systems report no capacity at all.
  if (space.capacity > 0 && static_cast<std::uintmax_t>(needed) > space.available) {
    throw InputError(
        fmt::format("{} encoded {}s need {} in {}, more than that disk has free. Choose another "
                    "--cache_dir, or lower --max_train_samples.",
                    count, encoding.noun, format_bytes(needed), cache.folder().string()));
  }
}

/// Holds places in an Encoding's inputs.
using Batch = std::vector<std::size_t>;

struct Encoder {
  Engine& engine;
  Console& console;
  const Cache& cache;
  const Encoding& encoding;
  int threads;

  [[nodiscard]] std::vector<Batch> missing_batches() const {
    const std::vector<std::size_t> distinct = distinct_places(encoding);
    ReadAhead<bool> present(
        distinct.size(), [&](std::size_t i) { return cache.contains(encoding.inputs[distinct[i]]); }, threads,
        std::size_t{16} * threads);
    std::vector<double> lacking(encoding.inputs.size());
    for (const std::size_t place : distinct) {
      lacking[place] = present.next() ? 0 : 1;
    }
    if (const auto count = std::ranges::count(lacking, 1); count > 0) {
      check_space(cache, encoding, count);
    }

    // An input that any rank lacks counts as missing, so that all cut the same batches.
    lacking = engine.all_reduce(std::move(lacking), Reduction::Max);
    std::vector<std::size_t> missing;
    for (std::size_t place = 0; place < lacking.size(); ++place) {
      if (lacking[place] > 0) {
        missing.push_back(place);
      }
    }
    std::vector<Batch> batches;
    for (const auto& [size, places] : by_size(encoding, missing)) {
      for (std::size_t i = 0; i < places.size(); ++i) {
        (i % encoding.batch_size == 0 ? batches.emplace_back() : batches.back()).push_back(places[i]);
      }
    }
    return batches;
  }

  void fill(const std::vector<Batch>& batches) const {
    // All ranks share the work. Where machines have no disk in common, each then makes up what it lacks; and last, a
    // rank that has a folder to itself does.
    const WorkShard of_all{static_cast<std::size_t>(engine.rank()), static_cast<std::size_t>(engine.world_size())};
    bool first = true;
    for (const WorkShard& share : {of_all, share_of_machine(engine), WorkShard{}}) {
      std::vector<Batch> own;
      for (std::size_t i = 0; i < batches.size(); ++i) {
        Batch batch = share.takes(i) ? batches[i] : Batch();
        std::erase_if(batch, [&](std::size_t place) { return cache.contains(encoding.inputs[place]); });
        if (!batch.empty()) {
          own.push_back(std::move(batch));
        }
      }
      write_batches(own, count_in(std::exchange(first, false) ? batches : own));
      engine.barrier();
    }
  }

  [[nodiscard]] std::map<Size, Tensors> rehearse() const {
    const auto groups = by_size(encoding, distinct_places(encoding));
    std::vector<Size> sizes;
    for (const auto& [size, places] : groups) {
      sizes.push_back(size);
    }
    std::ranges::stable_sort(sizes, std::greater(), [](Size size) { return std::int64_t{size.width} * size.height; });

    const c10::NoGradGuard no_grad;
    std::map<Size, Tensors> blanks;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const std::vector<Tensors> prepared(i < kSizesRehearsedInFull ? encoding.batch_size : 1,
                                          encoding.prepare(groups.at(sizes[i])[0]));
      for (const auto& [name, batch] : encoding.encode(upload(stack(prepared), engine.device()))) {
        blanks[sizes[i]][name] = at::zeros({}, batch.scalar_type()).expand(batch.sizes().slice(1));
      }
    }
    return blanks;
  }

  void write_batches(const std::vector<Batch>& batches, std::size_t all_ranks_count) const {
    std::vector<std::size_t> places;
    for (const Batch& batch : batches) {
      places.insert(places.end(), batch.begin(), batch.end());
    }
    ReadAhead<Tensors> reader(
        places.size(), [&](std::size_t i) { return encoding.prepare(places[i]); }, threads,
        encoding.batch_size + (std::size_t{2} * threads));
    Progress progress(console, "Encoding " + encoding.noun + "s", static_cast<std::int64_t>(all_ranks_count),
                      encoding.noun);
    std::future<void> writing; // Each entry waits for the disk, so a batch is written while the next is encoded.
    std::size_t done = 0;
    for (const Batch& batch : batches) {
      std::vector<Tensors> prepared(batch.size());
      std::ranges::generate(prepared, [&] { return reader.next(); });
      std::vector<Tensors> made;
      repeat_until_it_fits(engine, [&] { made = run(prepared); });
      if (writing.valid()) {
        writing.get();
      }
      writing = std::async(std::launch::async, [this, &batch, entries = std::move(made)] {
        for (std::size_t i = 0; i < batch.size(); ++i) {
          cache.write(encoding.inputs[batch[i]], entries[i]);
        }
      });
      done += batch.size();
      progress.update(static_cast<std::int64_t>(done * all_ranks_count / places.size()));
    }
    if (writing.valid()) {
      writing.get();
    }
  }

  [[nodiscard]] std::vector<Tensors> run(const std::vector<Tensors>& prepared) const {
    const c10::NoGradGuard no_grad;
    std::vector<Tensors> entries(prepared.size());
    for (const auto& [name, batch] : encoding.encode(upload(stack(prepared), engine.device()))) {
      const std::vector<at::Tensor> rows = batch.cpu().unbind();
      for (std::size_t i = 0; i < entries.size(); ++i) {
        entries[i][name] = rows[i];
      }
    }
    return entries;
  }
};

} // namespace

Entries encode_all(Engine& engine, Console& console, const Cache& cache, const Encoding& encoding, int threads) {
  const Encoder encoder{engine, console, cache, encoding, threads};
  Entries entries = [cache, inputs = encoding.inputs](std::size_t place) { return cache.read(inputs.at(place)); };
  if (encoding.inputs.empty()) {
    return entries;
  }
  const std::vector<Batch> batches = rehearsing() ? std::vector<Batch>() : encoder.missing_batches();
  if (batches.empty() && !rehearsing()) {
    console.say(fmt::format("All {} distinct {}s are in the cache.", distinct_places(encoding).size(), encoding.noun));
    return entries;
  }
  for (const FrozenModel& model : encoding.models) {
    engine.manage(model.module, model.options);
  }
  if (rehearsing()) {
    entries = [blanks = encoder.rehearse(), sizes = encoding.sizes](std::size_t place) {
      Tensors zeros = blanks.at(size_of(sizes, place));
      for (auto& [name, tensor] : zeros) {
        tensor = tensor.contiguous();
      }
      return zeros;
    };
  } else {
    encoder.fill(batches);
  }
  for (const FrozenModel& model : encoding.models) {
    engine.release(model.module);
  }
  return entries;
}

} // namespace dt::examples
