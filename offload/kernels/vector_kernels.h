#pragma once

#include "offload/kernels/host_kernels.h"

namespace dt::offload {

/// The indices from `begin` up to, and without, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// The arguments of HostKernels::accumulate.
struct Accumulation {
  void* sum = nullptr;
  Element sum_element = Element::Fp32;
  const void* addend = nullptr;
  Element addend_element = Element::Fp32;
  float factor = 1;
  bool overwrite = false;
};

/// The loops of one instruction set. They run on the calling thread, and trust their arguments.
struct VectorKernels {
  void (*adamw)(const AdamWRun& run, Range range);
  double (*sum_of_squares)(const void* values, Element element, Range range);
  double (*accumulate)(const Accumulation& accumulation, Range range);
  void (*store_masters)(const MasterWeights& to, const float* masters);
  void (*load_masters)(const MasterWeights& from, float* masters);
};

/// Returns null if this build or this processor lacks the set.
[[nodiscard]] const VectorKernels* find_vector_kernels(InstructionSet set);

} // namespace dt::offload
