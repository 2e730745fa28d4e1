#include "offload/kernels/fused_8bit_lane.h"

namespace dt::offload::fused {

void run_on_host(const Job& job) {
  std::array<Lane, kWarp> lanes;
  for (std::int64_t block = 0; block < job.blocks; ++block) {
    Largest largest;
    for (int lane = 0; lane < kWarp; ++lane) {
      lanes[lane] = Lane(job, block, lane);
      largest = larger(largest, lanes[lane].step(job));
    }
    for (const Lane& lane : lanes) {
      lane.encode(job, largest);
    }
  }
}

} // namespace dt::offload::fused
