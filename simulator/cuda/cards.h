#pragma once

#include <driver_types.h>

#include <cstdint>
#include <vector>

// The GPUs that a process sees, and its contexts on them. A "device" is a place in visible_cards().
namespace dt::stand_in {

/// The machine's numbers of those that CUDA_VISIBLE_DEVICES leaves. As in CUDA, the first call settles it.
[[nodiscard]] const std::vector<int>& visible_cards();
[[nodiscard]] bool is_device(int device);
/// The calling thread's.
[[nodiscard]] int& current_device();
[[nodiscard]] bool has_context(int device);

/// Starts the driver, which a forked child can then neither use nor start again.
cudaError_t enter_driver(const char* call);
/// Also makes a context on the calling thread's device, as most calls do.
cudaError_t enter_context(const char* call);

[[nodiscard]] cudaDeviceProp properties_of(int device);
/// The runtime and the driver number their attributes alike.
cudaError_t read_attribute(int* value, int attribute, int device);

/// A handle that differs from all earlier ones, and points at nothing.
[[nodiscard]] void* new_handle();

} // namespace dt::stand_in
