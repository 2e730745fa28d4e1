#include "runtime/model.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

namespace dt::runtime {
namespace {

std::string signature(const Survey& survey) {
  std::int64_t elements = 0;
  std::int64_t trained = 0;
  for (const Incoming& parameter : survey.parameters) {
    elements += parameter.tensor.numel();
    trained += parameter.group ? parameter.tensor.numel() : 0;
  }
  return fmt::format("a model of {} parameters ({} elements, {} trained)", survey.parameters.size(), elements, trained);
}

} // namespace

Model::Model(const Rank& rank, Survey survey, const Policy& policy, int first_id) : rank_(rank) {
  rank_.sequencer.together("taking over " + signature(survey));
  lay_out(std::move(survey.parameters), policy, first_id);
  take_homes(policy);
  buffers_ = std::move(survey.buffers);
}

Model::~Model() {
  for (Bucket& bucket : buckets_) {
    for (const Parameter& parameter : bucket.parameters) {
      if (PagedStorage* storage = parameter.storage.get()) {
        storage->point_at(nullptr);
        storage->source = nullptr;
        storage->bucket = nullptr;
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
  std::map<std::pair<bool, at::ScalarType>, std::vector<Incoming>> kinds;
  for (Incoming& parameter : parameters) {
    kinds[{parameter.group.has_value(), parameter.dtype}].push_back(std::move(parameter));
  }
  for (auto& [kind, members] : kinds) {
    const auto [trained, dtype] = kind;
    const int ranks = (trained ? policy.trained : policy.frozen).sliced ? rank_.world.size() : 1;
    std::vector<std::int64_t> numels;
    for (const Incoming& member : members) {
      numels.push_back(member.tensor.numel());
    }
    const std::int64_t target = policy.bucket_size / static_cast<std::int64_t>(c10::elementSize(dtype));
    // Whole gradients are reduced in slices too, so trained buckets are always padded for every rank.
    for (const auto& layout : partition::lay_out(numels, target, trained ? rank_.world.size() : ranks)) {
      Bucket& bucket = buckets_.emplace_back();
      bucket.id = first_id + static_cast<int>(incoming_.size());
      bucket.name = members[layout.first_parameter].name;
      bucket.dtype = dtype;
      bucket.numel = layout.numel;
      bucket.owned = bucket.share = partition::slice_of(layout.numel, rank_.world.rank() % ranks, ranks);
      std::vector<Incoming>& given = incoming_.emplace_back();
      for (const Range& range : layout.parameters) {
        given.push_back(std::move(members[layout.first_parameter + given.size()]));
        bucket.parameters.push_back({given.back().tensor, range});
      }
    }
  }
}

std::vector<std::size_t> Model::groups_of(const Bucket& bucket) const {
  std::vector<std::size_t> groups;
  for (const Incoming& parameter : incoming_.at(bucket.id - buckets_.front().id)) {
    if (parameter.group) {
      groups.push_back(*parameter.group);
    }
  }
  return groups;
}

void Model::take_homes(const Policy& policy) {
  offload::Memory& memory = rank_.memory;
  const comm::World& world = rank_.world;
  std::int64_t frozen_bytes = 0;
  for (const Bucket& bucket : buckets_) {
    frozen_bytes += groups_of(bucket).empty() ? offload::Memory::whole_pages(bucket.bytes()) : 0;
  }
  const bool wanted = policy.frozen.on_host && frozen_bytes > 0;
  const auto file = wanted && !memory.hollow() ? share_on_machine(frozen_bytes) : std::nullopt;
  const bool shared = file || (wanted && memory.hollow() && world.local_size() > 1);

  std::int64_t file_offset = 0;
  for (Bucket& bucket : buckets_) {
    const bool frozen = groups_of(bucket).empty();
    const Homes& homes = frozen ? policy.frozen : policy.trained;
    const char* name = frozen ? "frozen weights" : "trained weights";
    if (frozen && shared) {
      bucket.host = memory.shared(name, bucket.numel, bucket.dtype, file, file_offset, world.local_size());
      bucket.owned = partition::slice_of(bucket.numel, world.local_rank(), world.local_size());
      file_offset += offload::Memory::whole_pages(bucket.bytes());
    } else if (homes.on_host) {
      bucket.host = memory.on_host(name, bucket.share.size(), bucket.dtype, offload::Pinned::Yes);
    }
    if (homes.permanent) {
      bucket.permanent = memory.on_device(name, bucket.numel, bucket.dtype).zero_();
    }
    if (homes.on_device) {
      bucket.device = homes.permanent ? bucket.permanent.narrow(0, bucket.share.begin, bucket.share.size())
                                      : memory.on_device(name, bucket.share.size(), bucket.dtype).zero_();
    }
  }
}

std::optional<offload::SharedFile> Model::share_on_machine(std::int64_t bytes) const {
  comm::World& world = rank_.world;
  std::optional<offload::SharedFile> file;
  bool everywhere = false;
  rank_.sequencer.together("sharing frozen weights", [&] {
    if (world.local_rank() == 0) {
      file = offload::SharedFile::create(bytes);
    }
    const std::vector<std::string> addresses = world.all_gather_text(file ? file->address() : "");
    if (world.local_rank() != 0) {
      file = offload::SharedFile::open(addresses.at(world.local_ranks().front()));
    }
    const std::vector<std::string> opened = world.all_gather_text(file ? "yes" : "");
    everywhere = std::ranges::none_of(world.local_ranks(), [&](int rank) { return opened.at(rank).empty(); });
  });
  if (!everywhere && world.local_rank() == 0) {
    fmt::print(stderr, "dt: this machine's ranks cannot share memory, so each keeps its own copy of frozen weights.\n");
  }
  return everywhere && world.local_size() > 1 ? std::move(file) : std::nullopt;
}

at::Tensor Model::values_of(const Incoming& incoming) const {
  if (incoming.stored) {
    return incoming.stored->read();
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

void Model::load(PageSource& source) {
  const c10::NoGradGuard no_grad;
  for (std::size_t number = 0; number < buckets_.size(); ++number) {
    Bucket& bucket = buckets_[number];
    for (std::size_t index = 0; index < bucket.parameters.size(); ++index) {
      Incoming& incoming = incoming_[number][index];
      Parameter& parameter = bucket.parameters[index];
      const bool needless = incoming.stored && parameter.range.intersect(bucket.owned).empty();
      if (!rank_.memory.hollow()) {
        bucket.write(parameter, needless ? at::Tensor() : values_of(incoming).reshape({-1}));
      }
      incoming.stored.reset();

      parameter.tensor.mutable_grad().reset();
      parameter.storage = PagedStorage::install(parameter.tensor, bucket.dtype, rank_.device.id());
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
