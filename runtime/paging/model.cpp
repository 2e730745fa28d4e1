#include "runtime/paging/model.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <tuple>
#include <utility>

#include "base/files.h"
#include "base/safetensors.h"
#include "comm/sharing.h"
#include "dt/run.h"
#include "runtime/optim/optimizer_state.h"
#include "runtime/paging/model_files.h"
#include "runtime/paging/packing.h"
#include "runtime/spread.h"

namespace dt::runtime {
namespace {

/// Loading holds this many elements of a file at a time.
constexpr std::int64_t kLoadedAtOnce = std::int64_t{1} << 20;
/// What rounding an element to fp8 holds: it and its magnitude in fp32, and its code.
constexpr std::int64_t kQuantisingBytes = 9;
/// The most host memory that a trained parameter takes: fp16, with accumulation.
constexpr std::int64_t kMostTrainedBytes = 18;

std::string signature(const ModelInventory& survey) {
  std::int64_t elements = 0;
  std::int64_t trained = 0;
  for (const Incoming& parameter : survey.parameters) {
    elements += parameter.tensor.numel();
    trained += parameter.group ? parameter.tensor.numel() : 0;
  }
  return fmt::format("a model of {} parameters ({} elements, {} trained)", survey.parameters.size(), elements, trained);
}

} // namespace

Model::Model(const RankContext& rank, ModelInventory survey, const Policy& policy, int first_id,
             std::int64_t frozen_before)
    : rank_(rank), alone_(survey.alone) {
  if (!alone_) {
    rank_.sequencer.together("taking over " + signature(survey));
  }
  lay_out(std::move(survey.parameters), policy, first_id);
  if (policy.frozen.on_host && !alone_) {
    offload_frozen(policy, frozen_before);
  }
  take_homes(policy, survey.state);
  buffers_ = std::move(survey.buffers);
}

Model::~Model() {
  for (Bucket& bucket : buckets_) {
    for (const Parameter& parameter : bucket.parameters) {
      if (PagedStorage* storage = parameter.storage.get()) {
        storage->forget();
        storage->why_empty =
            "this parameter's engine has released it or is gone. Read or save Engine::weights before that.";
      }
    }
  }
  try {
    for (const Incoming& buffer : buffers_) {
      buffer.tensor.set_data(buffer.tensor.cpu());
    }
  } catch (const c10::Error&) { // NOLINT(bugprone-empty-catch): a failed device keeps them.
  }
}

void Model::lay_out(std::vector<Incoming> parameters, const Policy& policy, int first_id) {
  // Trained models do not share buckets, so that each has a gradient norm of its own.
  std::map<std::tuple<bool, at::ScalarType, std::size_t>, std::vector<Incoming>> kinds;
  for (Incoming& parameter : parameters) {
    const std::tuple kind(parameter.group.has_value(), parameter.dtype, parameter.group ? parameter.model : 0);
    kinds[kind].push_back(std::move(parameter));
  }
  for (auto& [kind, members] : kinds) {
    const auto [trained, dtype, model] = kind;
    const int ranks = (trained ? policy.trained : policy.frozen).sliced && !alone_ ? rank_.world.size() : 1;
    std::vector<std::int64_t> numels;
    for (const Incoming& member : members) {
      numels.push_back(member.tensor.numel());
    }
    const std::int64_t target = policy.bucket_size / static_cast<std::int64_t>(c10::elementSize(dtype));
    // Whole gradients are reduced in slices too, so trained buckets are always padded for every rank.
    for (const auto& layout : partition::lay_out(numels, target, trained ? rank_.world.size() : ranks)) {
      Bucket& bucket = buckets_.emplace_back();
      bucket.id = first_id + static_cast<int>(incoming_.size());
      bucket.alone = alone_;
      bucket.name = members[layout.first_parameter].name;
      bucket.dtype = bucket.paged_type = dtype;
      bucket.numel = bucket.paged_numel = layout.numel;
      std::vector<Incoming>& given = incoming_.emplace_back();
      for (const Range& range : layout.parameters) {
        const Incoming& member = given.emplace_back(std::move(members[layout.first_parameter + given.size()]));
        bucket.parameters.push_back(
            {member.tensor, range, range, !trained && member.store_as_fp8 && suits_fp8(member.tensor)});
      }
      if (std::ranges::any_of(bucket.parameters, &Parameter::fp8)) {
        lay_out_bytes(bucket, ranks);
      }
      bucket.owned = bucket.share = partition::slice_of(bucket.numel, rank_.world.rank() % ranks, ranks);
    }
  }
}

const std::vector<Incoming>& Model::given_for(const Bucket& bucket) const {
  return incoming_.at(bucket.id - buckets_.front().id);
}

std::vector<std::size_t> Model::groups_of(const Bucket& bucket) const {
  std::vector<std::size_t> groups;
  for (const Incoming& parameter : given_for(bucket)) {
    if (parameter.group) {
      groups.push_back(*parameter.group);
    }
  }
  return groups;
}

void Model::take_homes(const Policy& policy, StateType state) {
  offload::Memory& memory = rank_.memory;
  const auto stays_home = [&](const Homes& homes) {
    return rank_.device.id().is_cpu() && homes.on_host && !homes.on_device;
  };
  // Weights in host memory would cross the link twice a step, though the device can round them from their masters.
  const auto masters_suffice = [&](const Bucket& bucket) {
    return !policy.update_on_host && !rank_.device.id().is_cpu() && keeps_masters(state, bucket.dtype);
  };
  if (stays_home(policy.trained) && policy.trained.sliced && rank_.world.local_size() == rank_.world.size()) {
    join_trained_homes();
  }
  for (Bucket& bucket : buckets_) {
    const bool frozen = groups_of(bucket).empty();
    const Homes& homes = frozen ? policy.frozen : policy.trained;
    const char* name = frozen ? "frozen weights" : "trained weights";
    if (homes.on_host && (frozen ? alone_ : !masters_suffice(bucket)) && !bucket.in_place) {
      bucket.host = memory.on_host(name, bucket.share.size(), bucket.dtype, offload::Pinned::Yes);
    }
    if (stays_home(homes) && bucket.host.defined() && !bucket.sliced() && !bucket.has_fp8()) {
      bucket.permanent = bucket.host;
      bucket.in_place = true;
    }
    // A place for the wide form of fp8 would undo the saving.
    const bool permanent = (homes.permanent || (alone_ && homes.on_device)) && !bucket.has_fp8() && !bucket.in_place;
    if (permanent) {
      bucket.permanent = memory.on_device(name, bucket.numel, bucket.dtype).zero_();
    }
    if (homes.on_device) {
      bucket.device = permanent ? bucket.permanent.narrow(0, bucket.share.begin, bucket.share.size())
                                : memory.on_device(name, bucket.share.size(), bucket.dtype).zero_();
    }
  }
}

void Model::join_trained_homes() {
  std::int64_t total = 0;
  for (const Bucket& bucket : buckets_) {
    total += groups_of(bucket).empty() ? 0 : offload::Memory::whole_pages(bucket.bytes());
  }
  const auto file = total > 0 ? share_on_machine(total) : std::nullopt;
  std::int64_t offset = 0;
  for (Bucket& bucket : buckets_) {
    if (file && !groups_of(bucket).empty()) {
      bucket.permanent =
          rank_.memory.shared("trained weights", bucket.numel, bucket.dtype, file, offset, rank_.world.size());
      bucket.host = bucket.permanent.narrow(0, bucket.share.begin, bucket.share.size());
      bucket.in_place = true;
      offset += offload::Memory::whole_pages(bucket.bytes());
    }
  }
}

// A quarter of the budget is left for what the ledger does not see, and for models that are still to come.
std::int64_t Model::spare_host_memory() const {
  std::int64_t spare = (rank_.memory.host_budget() / 4 * 3) - rank_.memory.ledger().total(offload::Tier::Host);
  for (const Bucket& bucket : buckets_) {
    spare -= groups_of(bucket).empty() ? 0 : bucket.share.size() * kMostTrainedBytes;
  }
  return spare * rank_.world.local_size();
}

void Model::offload_frozen(const Policy& policy, std::int64_t frozen_before) {
  offload::Memory& memory = rank_.memory;
  comm::World& world = rank_.world;
  ModelFiles files(rank_, policy.bucket_size);
  const auto in_file = [&](const Incoming& parameter) { return ModelFiles::holds(parameter, memory.hollow()); };
  std::vector<Bucket*> frozen;
  std::int64_t total = 0;
  // For each bucket whether it has no file, and then the room, negated: ranks that share homes must choose alike.
  std::vector<double> facts;
  for (Bucket& bucket : buckets_) {
    if (groups_of(bucket).empty()) {
      frozen.push_back(&bucket);
      total += offload::Memory::whole_pages(bucket.bytes());
      facts.push_back(std::ranges::all_of(given_for(bucket), in_file) ? 0 : 1);
    }
  }
  if (frozen.empty()) {
    return;
  }
  facts.push_back(-static_cast<double>(
      policy.frozen_host_memory ? std::min(*policy.frozen_host_memory - frozen_before, total * world.local_size())
                                : spare_host_memory()));
  rank_.sequencer.together("placing frozen weights", [&] { world.all_reduce(facts, comm::Combine::Max); });
  const auto file = memory.hollow() ? std::nullopt : share_on_machine(total);
  const bool shared = file || (memory.hollow() && world.local_size() > 1);
  if (!shared && world.local_size() > 1 && world.local_rank() == 0) {
    std::cerr << "dt: this machine's ranks cannot share memory, so each keeps its own copy of frozen weights.\n";
  }
  const int copies = shared ? 1 : world.local_size();

  auto room = static_cast<std::int64_t>(-facts.back()) / copies;
  std::vector<std::int64_t> sizes;
  for (std::size_t index = 0; index < frozen.size(); ++index) {
    const std::int64_t bytes = offload::Memory::whole_pages(frozen[index]->bytes());
    sizes.push_back(facts[index] > 0 ? 0 : bytes);
    room -= bytes - sizes.back();
  }
  const std::vector<bool> keep = keep_evenly(sizes, room);

  std::int64_t offset = 0;
  for (std::size_t index = 0; index < frozen.size(); ++index) {
    Bucket& bucket = *frozen[index];
    if (!keep[index]) {
      bucket.backing = files.back(bucket, given_for(bucket));
      continue;
    }
    if (shared) {
      bucket.host = memory.shared("frozen weights", bucket.numel, bucket.dtype, file, offset, world.local_size());
      bucket.owned = partition::slice_of(bucket.numel, world.local_rank(), world.local_size());
    } else {
      bucket.host = memory.on_host("frozen weights", bucket.numel, bucket.dtype, offload::Pinned::Yes);
    }
    offset += offload::Memory::whole_pages(bucket.bytes());
  }
  frozen_on_host_ = offset * copies;
}

std::optional<SharedFile> Model::share_on_machine(std::int64_t bytes) const {
  std::optional<SharedFile> file;
  rank_.sequencer.together("sharing weights", [&] { file = comm::share_on_machine(rank_.world, bytes); });
  return rank_.world.local_size() > 1 ? std::move(file) : std::nullopt;
}

at::Tensor Model::values_of(const Incoming& incoming) const {
  if (incoming.stored) {
    return incoming.stored->read();
  }
  if (alone_) {
    return incoming.tensor.detach().cpu().contiguous();
  }
  const bool root = rank_.world.rank() == 0;
  at::Tensor values = incoming.tensor.detach()
                          .to(at::kCPU, incoming.tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/!root)
                          .contiguous();
  rank_.sequencer.together(fmt::format("copying {} bytes of {}", values.nbytes(), incoming.name), [&] {
    rank_.world.broadcast({static_cast<std::byte*>(values.data_ptr()), values.nbytes()}, 0);
  });
  return values;
}

void Model::fill(Bucket& bucket, const Parameter& parameter, const Incoming& incoming) const {
  const bool stays_in_file = bucket.backing && !incoming.group;
  if (stays_in_file || (incoming.stored && parameter.range.intersect(bucket.owned).empty())) {
    return;
  }
  report_progress();
  const bool in_pieces = ModelFiles::holds(incoming, rank_.memory.hollow());
  const std::int64_t numel = parameter.place.size();
  const std::int64_t at_once = in_pieces ? std::min(numel, kLoadedAtOnce) : numel;
  // Counted, but not refused: the module is half taken over by now.
  const auto width = static_cast<std::int64_t>(
      c10::elementSize(incoming.stored ? incoming.stored->dtype : incoming.tensor.scalar_type()));
  const std::int64_t converted = parameter.fp8 ? kQuantisingBytes : (incoming.group && width != 4 ? 4 : 0);
  const auto passing =
      rank_.memory.ledger().add(offload::Tier::Host, "weights being loaded", at_once * (width + converted));
  if (rank_.memory.hollow()) {
    return;
  }
  if (!in_pieces) {
    bucket.write(parameter, values_of(incoming).reshape({-1}));
    return;
  }
  // Mapping the tensor would count all of it as this process's memory, and end it if the file were cut meanwhile.
  const FileRange* source = file_range_of(*incoming.stored);
  const at::Tensor buffer = at::empty({at_once}, source->dtype);
  for (std::int64_t first = 0; first < numel; first += kLoadedAtOnce) {
    const at::Tensor piece = buffer.slice(0, 0, numel - first);
    source->file->read(source->offset + (first * piece.element_size()), static_cast<std::int64_t>(piece.nbytes()),
                       piece.data_ptr());
    bucket.write(parameter, piece, first);
  }
}

void Model::load(PageSource& source) {
  const c10::NoGradGuard no_grad;
  for (std::size_t number = 0; number < buckets_.size(); ++number) {
    Bucket& bucket = buckets_[number];
    for (std::size_t index = 0; index < bucket.parameters.size(); ++index) {
      Incoming& incoming = incoming_[number][index];
      Parameter& parameter = bucket.parameters[index];
      fill(bucket, parameter, incoming);
      incoming.stored.reset();

      parameter.tensor.mutable_grad().reset();
      parameter.storage = PagedStorage::install(parameter.tensor, bucket.paged_type, rank_.device.id());
      parameter.storage->source = &source;
      parameter.storage->bucket = &bucket;
      parameter.storage->parameter = index;
      parameter.tensor.set_requires_grad(incoming.group.has_value());
    }
  }
  for (Incoming& buffer : buffers_) {
    buffer.tensor.set_data(
        rank_.memory.hollow()
            ? at::empty(buffer.tensor.sizes(), at::TensorOptions(rank_.device.id()).dtype(buffer.dtype))
            : values_of(buffer).to(rank_.device.id(), buffer.dtype, /*non_blocking=*/false, /*copy=*/true));
    buffer.stored.reset();
  }
}

} // namespace dt::runtime
