#include "offload/kernels/fused_8bit_lane.h"

namespace dt::offload::fused {
namespace {

constexpr int kWarps = 8;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

/// A warp takes one block. Warps share nothing, and those past the last block leave whole, so every lane that a shuffle
/// names is there.
__global__ void __launch_bounds__(kWarps* kWarp) adamw_8bit(const Job job) {
  const std::int64_t block = (std::int64_t{blockIdx.x} * kWarps) + (threadIdx.x / kWarp);
  if (block >= job.blocks) {
    return;
  }
  Lane lane(job, block, static_cast<int>(threadIdx.x % kWarp));
  Largest largest = lane.step(job);
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    largest = larger(largest, {__shfl_xor_sync(kAllLanes, largest.mean, distance),
                               __shfl_xor_sync(kAllLanes, largest.square, distance)});
  }
  __syncwarp(); // A shuffle orders no memory, and the old scales must have been read before the new ones are written.
  lane.encode(job, largest);
}

} // namespace

// A grid may be 2^31 - 1 wide, which is enough for 2^42 elements.
void launch(const Job& job, void* stream) {
  const auto grid = static_cast<unsigned>((job.blocks + kWarps - 1) / kWarps);
  adamw_8bit<<<grid, kWarps * kWarp, 0, static_cast<cudaStream_t>(stream)>>>(job);
}

} // namespace dt::offload::fused
