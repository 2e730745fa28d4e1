#include "comm/communicator.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/team.h"

namespace dt::comm {
namespace {

constexpr std::int64_t kScratchAlignment = 256;

std::int64_t aligned(std::int64_t bytes) {
  return (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
}

at::Tensor slice(const at::Tensor& whole, int rank, int ranks) {
  const std::int64_t length = whole.numel() / ranks;
  return whole.narrow(0, rank * length, length);
}

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  const auto begin = [](const at::Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.const_data_ptr()); };
  return a.is_alias_of(b) && begin(a) < begin(b) + b.nbytes() && begin(b) < begin(a) + a.nbytes();
}

void check_summed(at::ScalarType dtype) {
  TORCH_CHECK(dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf,
              "sums over ranks take fp32, bf16 or fp16, not ", dtype);
}

/// `result` is term `own`.
void sum_on_host(const at::Tensor& result, const std::vector<at::Tensor>& terms, int own, float scale) {
  std::vector<const void*> starts(terms.size());
  std::ranges::transform(terms, starts.begin(), [](const at::Tensor& term) { return term.const_data_ptr(); });
  sum_with(std::array{Piece{0, result}}, 0, starts, own, result.scalar_type(), scale,
           {static_cast<std::byte*>(result.data_ptr()), result.nbytes()});
}

void sum_on_device(const at::Tensor& result, const std::vector<at::Tensor>& terms, float scale,
                   const at::Tensor& sums) {
  sums.copy_(terms.front());
  for (std::size_t r = 1; r < terms.size(); ++r) {
    sums.add_(terms[r]);
  }
  if (scale != 1.0F) {
    sums.mul_(scale);
  }
  result.copy_(sums);
}

} // namespace

void Communicator::check_tensor(const at::Tensor& tensor) const {
  TORCH_CHECK(tensor.defined() && tensor.dim() == 1 && tensor.is_contiguous(),
              "a collective needs a flat, contiguous tensor");
  TORCH_CHECK(tensor.device().type() == device_.type() && (!device_.has_index() || tensor.device() == device_),
              "this communicator serves ", device_, ", but the tensor is on ", tensor.device());
}

void Communicator::check_buffer(const at::Tensor& buffer) const {
  check_tensor(buffer);
  TORCH_CHECK(buffer.numel() % world_.size() == 0, buffer.numel(), " elements do not make ", world_.size(),
              " equal slices");
}

void Communicator::all_gather(const at::Tensor& buffer) {
  check_buffer(buffer);
  if (world_.size() > 1 && buffer.numel() > 0) {
    gather_bytes(buffer.view(at::kByte));
  }
}

void Communicator::choose_order(bool needs_rank_order) {
  std::array facts{needs_rank_order || !can_sum() ? 1.0 : 0.0, static_cast<double>(world_.local_size())};
  world_.all_reduce(facts, Combine::Max);
  ranks_per_machine_ = facts[0] > 0 ? 0 : static_cast<std::int64_t>(facts[1]);
}

// An exchange brings each of a machine's ranks a slice from every rank elsewhere. A ring enters the machine once, and
// brings it all slices but one, in fp32.
bool Communicator::transport_sums(at::ScalarType dtype) const {
  const std::int64_t exchanged = ranks_per_machine_ * (world_.size() - ranks_per_machine_);
  return exchanged * at::elementSize(dtype) > (world_.size() - 1) * sizeof(float);
}

void Communicator::sum_floats(const at::Tensor& /*buffer*/) {
  TORCH_INTERNAL_ASSERT(false, "this transport cannot sum");
}

// Scratch holds every rank's term for this rank's slice, and after them, on a device, fp32 sums of 16-bit terms. Sums
// of fp32 terms use the place of this rank's own term, which stays in the buffer. Where the transport sums, scratch
// holds the whole buffer in fp32.
std::int64_t Communicator::scratch_bytes(std::int64_t numel, at::ScalarType dtype) const {
  if (world_.size() == 1 || sums_pieces()) {
    return 0;
  }
  if (transport_sums(dtype)) {
    return aligned(numel * static_cast<std::int64_t>(sizeof(float)));
  }
  const std::int64_t terms = aligned(numel * static_cast<std::int64_t>(at::elementSize(dtype)));
  const std::int64_t sums = aligned(numel / world_.size() * static_cast<std::int64_t>(sizeof(float)));
  return device_.is_cpu() || dtype == at::kFloat ? terms : terms + sums;
}

void Communicator::reduce_scatter(const at::Tensor& buffer, const at::Tensor& scratch, double scale) {
  check_buffer(buffer);
  const at::ScalarType dtype = buffer.scalar_type();
  check_summed(dtype);
  const int rank = world_.rank();
  const int ranks = world_.size();
  const auto factor = static_cast<float>(scale);
  if (buffer.numel() == 0 || (ranks == 1 && factor == 1.0F)) {
    return;
  }
  if (sums_pieces()) {
    sum_pieces(slice(buffer, rank, ranks), std::array{Piece{0, buffer}}, factor);
    return;
  }
  if (ranks == 1) {
    // With the CPU's kernels, mul_(Scalar) would first round the factor to the buffer's type.
    buffer.mul_(at::scalar_tensor(factor, at::kFloat));
    return;
  }

  const std::int64_t needed = scratch_bytes(buffer.numel(), dtype);
  TORCH_CHECK(scratch.defined() && scratch.scalar_type() == at::kByte && scratch.dim() == 1 &&
                  scratch.is_contiguous() && scratch.device() == buffer.device() && scratch.numel() >= needed &&
                  scratch.storage_offset() % 4 == 0,
              "this sum needs a flat scratch tensor of ", needed, " bytes on ", buffer.device(),
              ", which starts at a multiple of 4");
  TORCH_CHECK(!overlap(buffer, scratch.narrow(0, 0, needed)), "the scratch tensor overlaps the buffer");
  if (transport_sums(dtype)) { // In 16 bits it would round the sum at every rank, and fp16 could overflow.
    const auto wide_bytes = buffer.numel() * static_cast<std::int64_t>(sizeof(float));
    const at::Tensor wide = scratch.narrow(0, 0, wide_bytes).view(at::kFloat).copy_(buffer);
    sum_floats(wide);
    slice(buffer, rank, ranks).copy_(slice(wide, rank, ranks).mul_(factor));
    return;
  }
  const auto bytes = static_cast<std::int64_t>(buffer.nbytes());
  const at::Tensor received = scratch.narrow(0, 0, bytes).view(dtype);
  exchange_bytes(received.view(at::kByte), buffer.view(at::kByte));

  std::vector<at::Tensor> terms;
  terms.reserve(ranks);
  for (int r = 0; r < ranks; ++r) {
    terms.push_back(slice(r == rank ? buffer : received, r, ranks));
  }
  const at::Tensor& result = terms[rank];
  if (device_.is_cpu()) {
    sum_on_host(result, terms, rank, factor);
  } else if (dtype == at::kFloat) {
    sum_on_device(result, terms, factor, slice(received, rank, ranks));
  } else {
    const auto sum_bytes = result.numel() * static_cast<std::int64_t>(sizeof(float));
    sum_on_device(result, terms, factor, scratch.narrow(0, aligned(bytes), sum_bytes).view(at::kFloat));
  }
}

void Communicator::reduce_scatter(const at::Tensor& result, Pieces pieces, double scale) {
  TORCH_CHECK(sums_pieces(), "this transport (", description(), ") sums whole buffers only");
  check_tensor(result);
  check_summed(result.scalar_type());
  std::int64_t end = 0;
  for (const auto& [offset, values] : pieces) {
    check_tensor(values);
    TORCH_CHECK(values.scalar_type() == result.scalar_type() && offset >= end && !overlap(values, result),
                "the pieces of a sum must ascend, be of its type, and lie apart from each other and from it");
    end = offset + values.numel();
  }
  TORCH_CHECK(end <= result.numel() * world_.size(), "the pieces of a sum end past its ", world_.size(), " slices");
  if (result.numel() > 0) {
    sum_pieces(result, pieces, static_cast<float>(scale));
  }
}

void Communicator::sum_pieces(const at::Tensor& result, Pieces pieces, float scale) {
  constexpr std::size_t kChunk = std::size_t{1} << 18;
  const std::span whole(static_cast<std::byte*>(result.data_ptr()), result.nbytes());
  // A world of one has no thread for collectives, so this is the one that runs the model.
  for_each_on_team(static_cast<std::int64_t>((whole.size() + kChunk - 1) / kChunk), [&](std::int64_t chunk) {
    const std::size_t begin = chunk * kChunk;
    std::array<const void*, 1> own{};
    sum_with(pieces, begin, own, 0, result.scalar_type(), scale,
             whole.subspan(begin, std::min(kChunk, whole.size() - begin)));
  });
}

void Communicator::all_reduce(const at::Tensor& buffer, const at::Tensor& scratch, double scale) {
  reduce_scatter(buffer, scratch, scale);
  all_gather(buffer);
}

} // namespace dt::comm
