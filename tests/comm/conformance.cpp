#include "tests/comm/conformance.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <thread>

#include "offload/host_limit.h"

namespace dt::comm {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::array kSummed{at::kFloat, at::kBFloat16, at::kHalf};
constexpr std::array<std::int64_t, 5> kSlices{0, 1, 7, 256, 5003};

/// What rank `owner` holds, on the host. Every rank can work it out, so the references need no communication.
at::Tensor values_of(int owner, std::int64_t numel, at::ScalarType dtype) {
  const at::Generator random = at::detail::createCPUGenerator(numel * 10 + owner);
  if (!at::isFloatingType(dtype)) {
    return at::randint(0, 100, {numel}, random).to(dtype);
  }
  // Of many magnitudes, so that another order of summation, or an earlier rounding, shows.
  return at::randn({numel}, random).mul(at::randn({numel}, random).mul(2).exp().clamp_max(1000)).to(dtype);
}

at::Tensor slice_of(const at::Tensor& whole, int rank, int ranks) {
  return whole.narrow(0, rank * (whole.numel() / ranks), whole.numel() / ranks);
}

template <class Part>
at::Tensor joined(int ranks, Part part) {
  std::vector<at::Tensor> parts;
  parts.reserve(ranks);
  for (int r = 0; r < ranks; ++r) {
    parts.push_back(part(r));
  }
  return at::cat(parts);
}

at::Tensor sum_of(int ranks, std::int64_t numel, at::ScalarType dtype, double scale) {
  at::Tensor sum = values_of(0, numel, dtype).to(at::kFloat);
  for (int r = 1; r < ranks; ++r) {
    sum = sum.add(values_of(r, numel, dtype).to(at::kFloat));
  }
  return sum.mul(scale).to(dtype);
}

testing::AssertionResult same_bits(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor host = actual.cpu();
  if (host.dtype() == expected.dtype() && host.sizes() == expected.sizes() &&
      (host.numel() == 0 || host.view(at::kByte).equal(expected.view(at::kByte)))) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << expected.numel() << " elements of " << expected.dtype() << " differ";
}

} // namespace

void Conformance::SetUp() {
  const std::optional<at::Device> prepared = GetParam().prepare(world);
  if (!prepared) {
    GTEST_SKIP() << "needs " << GetParam().needs;
  }
  device = *prepared;
  communicator = GetParam().connect(world, device);
  ASSERT_THAT(communicator->description(), testing::StartsWith(ranks > 1 ? GetParam().transport : "none"));
}

at::Tensor Conformance::scratch_for(const at::Tensor& buffer) const {
  // 255 is NaN in every type, should any of it be read before it is written.
  const std::int64_t bytes = communicator->scratch_bytes(buffer.numel(), buffer.scalar_type());
  return at::full({bytes}, 255, at::TensorOptions(at::kByte).device(device));
}

TEST_P(Conformance, GathersAnyType) {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kByte, at::kLong, at::kDouble}) {
    for (const std::int64_t slice : kSlices) {
      const at::Tensor buffer = values_of(rank, slice * ranks, dtype).to(device);
      communicator->all_gather(buffer);
      EXPECT_TRUE(same_bits(
          buffer, joined(ranks, [&](int r) { return slice_of(values_of(r, slice * ranks, dtype), r, ranks); })));
    }
  }
}

TEST_P(Conformance, SumsInFp32InRankOrderAndRoundsOnce) {
  for (const auto dtype : kSummed) {
    for (const std::int64_t slice : kSlices) {
      for (const double scale : {1.0, 1.0 / 3}) {
        const at::Tensor expected = sum_of(ranks, slice * ranks, dtype, scale);
        const at::Tensor scattered = values_of(rank, slice * ranks, dtype).to(device);
        communicator->reduce_scatter(scattered, scratch_for(scattered), scale);
        EXPECT_TRUE(same_bits(slice_of(scattered, rank, ranks), slice_of(expected, rank, ranks)));

        const at::Tensor whole = values_of(rank, slice * ranks, dtype).to(device);
        communicator->all_reduce(whole, scratch_for(whole), scale);
        EXPECT_TRUE(same_bits(whole, expected));
      }
    }
  }
}

TEST_P(Conformance, SumsPiecesAsTheBufferThatTheyMake) {
  if (!communicator->sums_pieces()) {
    GTEST_SKIP() << "this transport sums whole buffers only";
  }
  constexpr std::int64_t kSlice = 5003;
  const std::int64_t numel = kSlice * ranks;
  // Each rank has gaps of its own, at both ends too, and the third has no piece at all.
  const auto pieces_of = [&](int owner, at::ScalarType dtype) {
    const at::Tensor values = values_of(owner, numel, dtype);
    std::vector<Piece> pieces;
    for (std::int64_t offset = 3 + owner, length = 0; owner != 2 && offset + length < numel;
         offset += length + (length % 3 * 41), length = (length * 7 + 1 + owner) % 1201) {
      pieces.push_back({offset, values.narrow(0, offset, length).clone()});
    }
    return pieces;
  };
  for (const auto dtype : kSummed) {
    const auto buffer_of = [&](int owner) {
      at::Tensor buffer = at::zeros({numel}, dtype);
      for (const auto& [offset, values] : pieces_of(owner, dtype)) {
        buffer.narrow(0, offset, values.numel()).copy_(values);
      }
      return buffer;
    };
    at::Tensor sum = buffer_of(0).to(at::kFloat);
    for (int r = 1; r < ranks; ++r) {
      sum = sum.add(buffer_of(r).to(at::kFloat));
    }
    const at::Tensor expected = slice_of(sum.mul(1.0 / 3).to(dtype), rank, ranks);
    for (const int whole_on : {-1, 1}) {
      at::Tensor result = at::full({kSlice}, 7, dtype);
      if (rank == whole_on) {
        const at::Tensor buffer = buffer_of(rank);
        communicator->reduce_scatter(buffer, scratch_for(buffer), 1.0 / 3);
        result = slice_of(buffer, rank, ranks);
      } else {
        communicator->reduce_scatter(result, pieces_of(rank, dtype), 1.0 / 3);
      }
      EXPECT_TRUE(same_bits(result, expected));
    }
  }
}

TEST_P(Conformance, AnFp16MeanOverflowsOnlyIfATermHas) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const at::Tensor host = at::full({ranks * 3L}, 49152.0, at::kHalf);
  if (rank == ranks - 1) {
    host[1].fill_(kInfinity);
    host[2].fill_(std::numeric_limits<double>::quiet_NaN());
  }
  const at::Tensor buffer = host.to(device);
  communicator->all_reduce(buffer, scratch_for(buffer), 1.0 / ranks);
  const at::Tensor mean = buffer.cpu();
  EXPECT_EQ(mean[0].item<double>(), 49152.0);
  EXPECT_EQ(mean[1].item<double>(), kInfinity);
  EXPECT_TRUE(std::isnan(mean[2].item<double>()));
}

TEST_P(Conformance, StaysInsideViewsOfLargerTensors) {
  const std::int64_t numel = 300L * ranks;
  for (const auto dtype : kSummed) {
    const at::Tensor margin = at::full({256}, 5, dtype);
    const at::Tensor slab = at::cat({margin, values_of(rank, numel, dtype), margin}).to(device);
    const std::int64_t bytes = communicator->scratch_bytes(numel, dtype);
    const at::Tensor scratch = at::zeros({bytes + 512}, at::TensorOptions(at::kByte).device(device));
    communicator->all_reduce(slab.narrow(0, 256, numel), scratch.narrow(0, 256, bytes), 0.5);
    EXPECT_TRUE(same_bits(slab, at::cat({margin, sum_of(ranks, numel, dtype, 0.5), margin})));
    EXPECT_FALSE(scratch.narrow(0, 0, 256).cpu().any().item<bool>());
    EXPECT_FALSE(scratch.narrow(0, bytes + 256, 256).cpu().any().item<bool>());
  }
}

// As the engine uses it. The simulated device throws if a call strays from the current stream, or outlasts its event.
TEST_P(Conformance, IsOrderedOnTheCurrentStreamOfAnyThread) {
  if (device.is_cpu()) {
    GTEST_SKIP() << "the CPU has no streams";
  }
  const c10::impl::VirtualGuardImpl api(device.type());
  const c10::Stream compute = api.getStream(device);
  const std::int64_t numel = 5000L * ranks;
  std::vector<at::Tensor> buffers;
  std::vector<at::Tensor> scratches;
  std::vector<c10::Event> events;
  for (const auto dtype : kSummed) {
    buffers.push_back(values_of(rank, numel, dtype).to(device));
    scratches.push_back(scratch_for(buffers.back()));
  }
  for (const at::Tensor& buffer : buffers) {
    buffer.neg_();
    events.emplace_back(device.type()).record(compute);
  }
  const auto on_another_stream = [&](c10::Event& event, const auto& call) {
    const c10::Stream side = api.getStreamFromGlobalPool(device);
    const c10::StreamGuard guard(side);
    event.block(side);
    EXPECT_NO_THROW(call());
    event.record(side);
  };
  std::jthread([&] {
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      on_another_stream(events[i], [&] { communicator->reduce_scatter(buffers[i], scratches[i], 1.0); });
    }
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      on_another_stream(events[i], [&] { communicator->all_gather(buffers[i]); });
    }
  }).join();
  for (std::size_t i = buffers.size(); i-- > 0;) {
    events[i].block(compute);
    EXPECT_TRUE(buffers[i].neg().cpu().equal(sum_of(ranks, numel, kSummed.at(i), 1.0)));
  }
  communicator->check();
}

TEST_P(Conformance, AllocatesNoDeviceMemory) {
  if (device.is_cpu()) {
    GTEST_SKIP() << "the CPU's allocator keeps no count";
  }
  c10::DeviceAllocator* allocator = c10::getDeviceAllocator(device.type());
  for (const auto dtype : kSummed) {
    const at::Tensor buffer = values_of(rank, 5000L * ranks, dtype).to(device);
    const at::Tensor scratch = scratch_for(buffer);
    allocator->resetPeakStats(device.index());
    communicator->all_reduce(buffer, scratch, 0.5);
    const auto bytes = allocator->getDeviceStats(device.index()).allocated_bytes[0];
    EXPECT_EQ(bytes.peak, bytes.current) << dtype;
  }
}

TEST_P(Conformance, ASecondWorksBesideAndAfterTheFirst) {
  World other_world;
  const auto second = GetParam().connect(other_world, device);
  const auto expect_works = [&](Communicator& through) {
    const at::Tensor buffer = at::full({ranks}, rank, at::TensorOptions(at::kFloat).device(device));
    through.all_gather(buffer);
    EXPECT_TRUE(same_bits(buffer, joined(ranks, [](int r) { return at::full({1}, r, at::kFloat); })));
  };
  expect_works(*second);
  expect_works(*communicator);
  communicator.reset();
  expect_works(*second);
}

TEST_P(Conformance, RefusesBadTensorsAndStillWorks) {
  const at::Tensor good = values_of(rank, 4L * ranks, at::kFloat).to(device);
  const auto refused = [](const char* words) { return ThrowsMessage<c10::Error>(HasSubstr(words)); };
  EXPECT_THAT([&] { communicator->all_gather(good.view({2, -1})); }, refused("flat, contiguous"));
  EXPECT_THAT([&] { communicator->all_gather(good.slice(0, 0, std::nullopt, 2)); }, refused("flat, contiguous"));
  EXPECT_THAT([&] { communicator->all_gather(good.to(at::kMeta)); }, refused("the tensor is on meta"));
  EXPECT_THAT([&] { communicator->reduce_scatter(good.to(at::kInt), at::Tensor(), 1.0); },
              refused("fp32, bf16 or fp16"));
  if (ranks > 1) {
    EXPECT_THAT([&] { communicator->all_gather(good.narrow(0, 0, ranks + 1)); }, refused("equal slices"));
  }
  if (ranks > 1 && !communicator->sums_pieces()) {
    EXPECT_THAT([&] { communicator->reduce_scatter(good, scratch_for(good).slice(0, 4), 1.0); }, refused("scratch"));
  } else {
    EXPECT_EQ(communicator->scratch_bytes(1 << 20, at::kHalf), 0);
  }
  const auto sum = [&](const std::vector<Piece>& pieces) {
    communicator->reduce_scatter(good.slice(0, 0, 4).clone(), pieces, 1.0);
  };
  if (communicator->sums_pieces()) {
    EXPECT_THAT([&] { sum({{1, good}}); }, refused("end past"));
    EXPECT_THAT([&] { sum({{0, good}, {0, good}}); }, refused("must ascend"));
    EXPECT_THAT([&] { sum({{0, good.to(at::kHalf)}}); }, refused("of its type"));
  } else {
    EXPECT_THAT([&] { sum({{0, good}}); }, refused("whole buffers only"));
  }
  communicator->all_reduce(good, scratch_for(good), 1.0);
  EXPECT_TRUE(same_bits(good, sum_of(ranks, 4L * ranks, at::kFloat, 1.0)));
}

TEST_P(Conformance, GathersSlicesOfMoreThanTwoToThe31Elements) {
  if (!GetParam().huge || ranks != 2) {
    GTEST_SKIP() << "runs once for each transport, on two ranks";
  }
  // A prime, so that no piece of a transfer can land in another's place unnoticed.
  constexpr std::int64_t kRow = 1'000'003;
  constexpr std::int64_t kRows = (std::int64_t{1} << 31) / kRow + 1;
  constexpr std::int64_t kBytes = 2 * kRows * kRow;
  const std::int64_t room =
      device.is_cpu()
          ? offload::available_host_memory() / world.local_size()
          : static_cast<std::int64_t>(c10::getDeviceAllocator(device.type())->getMemoryInfo(device.index()).first);
  double short_of_memory = room < kBytes * 3 / 2 ? 1 : 0;
  world.all_reduce({&short_of_memory, 1}, Combine::Max);
  if (short_of_memory != 0) {
    GTEST_SKIP() << "needs 6 GiB of free memory for each rank";
  }

  const at::Tensor buffer = at::empty({2, kRows, kRow}, at::TensorOptions(at::kByte).device(device));
  buffer[rank].copy_(values_of(rank, kRow, at::kByte).to(device));
  communicator->all_gather(buffer.view(-1));
  for (int r = 0; r < 2; ++r) {
    const at::Tensor row = values_of(r, kRow, at::kByte);
    std::int64_t wrong = 0;
    for (std::int64_t i = 0; i < kRows; ++i) {
      wrong += static_cast<std::int64_t>(std::memcmp(buffer[r][i].cpu().data_ptr(), row.data_ptr(), kRow) != 0);
    }
    EXPECT_EQ(wrong, 0);
  }
}

} // namespace dt::comm
