#pragma once

#include <string>

// dt's two changes to how LibTorch gets memory from CUDA. Both last for the life of the process.
namespace dt::offload::cuda {

/// Whether the current device can map memory as expandable segments do. LibTorch's own allocator cannot be the probe,
/// since a failure leaves it half mapped.
[[nodiscard]] bool can_map_memory(int device);

/// Turns expandable segments on, unless the user has configured the allocator or they fail on this device, which must
/// be the current one. Returns why they are off, or nothing.
[[nodiscard]] std::string prefer_expandable_segments(int device);

/// Makes LibTorch take pageable memory wherever pinning is refused. It pins for batches, and even for item(), and
/// would otherwise throw there once dt's own buffers have reached the system's limit.
void fall_back_to_pageable_memory();

} // namespace dt::offload::cuda
