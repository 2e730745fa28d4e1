#include "runtime/paging/model.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "base/files.h"
#include "base/safetensors.h"
#include "dt/run.h"

namespace dt::runtime {
namespace {

/// Loading holds this many elements of a file at a time.
constexpr std::int64_t kLoadedAtOnce = std::int64_t{1} << 20;

std::string signature(const ModelInventory& inventory) {
  std::int64_t elements = 0;
  std::int64_t trained = 0;
  for (const Incoming& parameter : inventory.parameters) {
    elements += parameter.tensor.numel();
    trained += parameter.group ? parameter.tensor.numel() : 0;
  }
  return fmt::format("a model of {} parameters ({} elements, {} trained)", inventory.parameters.size(), elements,
                     trained);
}

/// Returns nothing unless all of the parameters are in files.
std::vector<StoredTensor> files_of(const std::vector<Incoming>& parameters) {
  std::vector<StoredTensor> sources;
  for (const Incoming& parameter : parameters) {
    if (!parameter.stored || !offload::is_in_file(*parameter.stored)) {
      return {};
    }
    sources.push_back(*parameter.stored);
  }
  return sources;
}

} // namespace

Model::Model(const RankContext& rank, ModelInventory inventory, const partition::Placement& placement, int first_id,
             std::int64_t frozen_before)
    : rank_(rank), alone_(inventory.alone) {
  if (!alone_) {
    rank_.sequencer.together("taking over " + signature(inventory));
  }
  lay_out(std::move(inventory.parameters), placement, first_id);
  std::vector<partition::Applicant> applicants;
  for (Bucket& bucket : buckets_) {
    applicants.push_back(
        {bucket, files_of(given_for(bucket)), bucket.trained && inventory.keeps_masters(bucket.dtype)});
  }
  frozen_on_host_ = partition::give_homes(rank_, placement, applicants, frozen_before);
  buffers_ = std::move(inventory.buffers);
}

Model::~Model() {
  for (Bucket& bucket : buckets_) {
    for (const Parameter& parameter : bucket.parameters) {
      if (parameter.storage) {
        storage_of(parameter).make_empty(
            "this parameter's engine has released it or is gone. Read or save Engine::weights before that.");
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

void Model::lay_out(std::vector<Incoming> parameters, const partition::Placement& placement, int first_id) {
  // Trained models do not share buckets, so that each has a gradient norm of its own.
  std::map<std::tuple<bool, at::ScalarType, std::size_t>, std::vector<Incoming>> kinds;
  for (Incoming& parameter : parameters) {
    const std::tuple kind(parameter.group.has_value(), parameter.dtype, parameter.group ? parameter.model : 0);
    kinds[kind].push_back(std::move(parameter));
  }
  for (auto& [kind, members] : kinds) {
    const auto [trained, dtype, model] = kind;
    const int ranks = (trained ? placement.trained : placement.frozen).sharded && !alone_ ? rank_.world.size() : 1;
    std::vector<std::int64_t> numels;
    for (const Incoming& member : members) {
      numels.push_back(member.tensor.numel());
    }
    const std::int64_t target = placement.bucket_size / static_cast<std::int64_t>(c10::elementSize(dtype));
    // Whole gradients are reduced in slices too, so trained buckets are always padded for every rank.
    for (const auto& layout : partition::lay_out(numels, target, trained ? rank_.world.size() : ranks)) {
      Bucket& bucket = buckets_.emplace_back();
      bucket.id = first_id + static_cast<int>(incoming_.size());
      bucket.alone = alone_;
      bucket.name = members[layout.first_parameter].name;
      bucket.trained = trained;
      bucket.dtype = dtype;
      bucket.numel = layout.numel;
      std::vector<Incoming>& given = incoming_.emplace_back();
      std::vector<offload::StoredFormat::Member> stored;
      for (const Range& range : layout.parameters) {
        const Incoming& member = given.emplace_back(std::move(members[layout.first_parameter + given.size()]));
        bucket.parameters.push_back({member.tensor, range});
        stored.push_back({range, &offload::codec_for({member.tensor, trained, member.store_as_fp8})});
      }
      bucket.format = offload::StoredFormat(std::move(stored), dtype, layout.numel, ranks);
      bucket.owned = bucket.shard = partition::shard_of(bucket.format.numel(), rank_.world.rank() % ranks, ranks);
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

at::Tensor Model::values_of(const Incoming& incoming) const {
  if (incoming.stored) {
    return incoming.stored->read();
  }
  const bool is_source = alone_ || rank_.world.rank() == 0;
  const bool copies = !is_source || PagedStorage::of(incoming.tensor) != nullptr;
  at::Tensor values =
      incoming.tensor.detach().to(at::kCPU, incoming.tensor.scalar_type(), /*non_blocking=*/false, copies).contiguous();
  if (alone_) {
    return values;
  }
  rank_.sequencer.together(fmt::format("copying {} bytes of {}", values.nbytes(), incoming.name), [&] {
    rank_.world.broadcast({static_cast<std::byte*>(values.data_ptr()), values.nbytes()}, 0);
  });
  return values;
}

void Model::fill(Bucket& bucket, std::size_t parameter, const Incoming& incoming) const {
  const bool is_needed_here = !incoming.stored || !bucket.format.range_of(parameter).intersect(bucket.owned).empty();
  if (bucket.home->is_prefilled() || !is_needed_here) {
    return;
  }
  report_progress();
  const std::int64_t numel = incoming.tensor.numel();
  const bool in_pieces = incoming.stored && offload::is_in_file(*incoming.stored);
  const std::int64_t at_once = in_pieces ? std::min(numel, kLoadedAtOnce) : numel;
  const auto width = static_cast<std::int64_t>(
      c10::elementSize(incoming.stored ? incoming.stored->dtype : incoming.tensor.scalar_type()));
  const std::int64_t converted =
      bucket.trained && width != 4 ? 4 : bucket.format.member(parameter).codec->working_bytes();
  // This memory is counted but never refused, since the module is half taken over by now.
  const auto passing =
      rank_.memory.ledger().add(offload::Tier::Host, Purpose::WeightsBeingLoaded, at_once * (width + converted));
  rank_.memory.access([&] {
    const FileRange* source = in_pieces ? file_range_of(*incoming.stored) : nullptr;
    if (source == nullptr) {
      bucket.write(parameter, values_of(incoming).reshape({-1}));
      return;
    }
    // Mapping the tensor would count all of it as this process's memory, and end it if the file were cut meanwhile.
    const at::Tensor buffer = at::empty({at_once}, source->dtype);
    for (std::int64_t first = 0; first < numel; first += kLoadedAtOnce) {
      const at::Tensor piece = buffer.slice(0, 0, numel - first);
      source->file->read(source->offset + (first * piece.element_size()), static_cast<std::int64_t>(piece.nbytes()),
                         piece.data_ptr());
      bucket.write(parameter, piece, first);
    }
  });
}

void Model::load(PageSource& source) {
  const c10::NoGradGuard no_grad;
  for (std::size_t number = 0; number < buckets_.size(); ++number) {
    Bucket& bucket = buckets_[number];
    for (std::size_t index = 0; index < bucket.parameters.size(); ++index) {
      Incoming& incoming = incoming_[number][index];
      Parameter& parameter = bucket.parameters[index];
      fill(bucket, index, incoming);
      incoming.stored.reset();

      parameter.tensor.mutable_grad().reset();
      source.attach(bucket, index, incoming.guard_addresses);
      parameter.tensor.set_requires_grad(bucket.trained);
    }
  }
  for (Incoming& buffer : buffers_) {
    const at::Tensor placed =
        at::empty(buffer.tensor.sizes(), at::TensorOptions(rank_.device.id()).dtype(buffer.dtype));
    rank_.memory.access([&] { placed.copy_(values_of(buffer)); });
    buffer.tensor.set_data(placed);
    buffer.stored.reset();
  }
}

} // namespace dt::runtime
