#pragma once

#include <cstdint>

#include "offload/kernels/adamw_factors.h"
#include "offload/kernels/moment_codes.h"

/// The 8-bit AdamW update as one pass over a device's memory. See Note [8-bit moments].
namespace dt::offload::fused {

/// The arrays of elements start at a multiple of this many bytes, which is the most that a GPU's thread loads at once.
inline constexpr std::size_t kAlignment = 16;

struct Array {
  void* data = nullptr;
  Element element = Element::Fp32;
};

/// Whole blocks that step with the same settings. No two arrays overlap.
struct Job {
  std::int64_t blocks = 0;
  /// The fp32 masters, or bf16 weights without any, into which the update is rounded stochastically.
  Array weights;
  /// Unless its data is null, it receives the new masters as 16-bit weights, rounded as MasterWeights describes.
  Array rounded;
  Array gradient;
  std::int8_t* exp_avg = nullptr;
  std::uint8_t* exp_avg_sq = nullptr;
  float* exp_avg_scale = nullptr;
  float* exp_avg_sq_scale = nullptr;
  /// Each block's index within its parameter, on which its noise depends.
  const std::int32_t* block_indices = nullptr;
  AdamWFactors factors;
  codes::Noise mean_noise;
  codes::Noise square_noise;
  codes::Noise weight_noise;
};

/// Runs the GPU's source on the calling thread. The simulated GPUs get their values from it.
void run_on_host(const Job& job);

/// Launches one kernel on a cudaStream_t of the current GPU, and leaves any error for cudaGetLastError. Only a build
/// with nvcc has it.
void launch(const Job& job, void* stream);

} // namespace dt::offload::fused
