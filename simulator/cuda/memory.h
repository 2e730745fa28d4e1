#pragma once

#include <driver_types.h>

#include <cstddef>
#include <optional>
#include <vector>

// Device memory is address space that the host cannot touch.
//
// Note [Values]
// No kernel runs, so device memory reads as zeros. The exception is a modest upload from pageable memory, whose bytes
// follow copies and collectives until the next kernel, which might have written anywhere. That is enough for a program
// to test a link by sending noise through it.
//
// With CUDA_STAND_IN_VALUE_MIB, device memory is the host's own instead, so that dt can compute on it with the CPU's
// kernels (simulator/cuda_card.h). Copies up to that size move their bytes, and larger ones are dropped.
namespace dt::stand_in {

inline constexpr std::size_t kGranule = std::size_t{2} << 20;
using Values = std::optional<std::vector<std::byte>>;

[[nodiscard]] constexpr std::size_t whole_granules(std::size_t bytes) {
  return (bytes + kGranule - 1) / kGranule * kGranule;
}

/// Returns null if the system refuses.
[[nodiscard]] void* reserve_addresses(std::size_t bytes);
void free_addresses(void* start, std::size_t bytes);

/// Takes memory from a device's GPU. Returns false if it has no room.
[[nodiscard]] bool commit(int device, std::size_t bytes);
void release(int device, std::size_t bytes);
[[nodiscard]] std::size_t committed_bytes();

struct Range {
  std::size_t bytes = 0;
  int device = 0;
};

/// Makes reserved addresses a device's memory.
void map_range(const void* start, Range range);
/// Undoes the map_range() that starts there, if there is one.
std::optional<Range> unmap_range(const void* start);
/// Ranges that touch count as one, as the pages of an expandable segment do.
[[nodiscard]] bool on_device(const void* start, std::size_t bytes = 1);

cudaError_t pin(const char* call, const void* start, std::size_t bytes);
std::optional<Range> unpin(const void* start);
[[nodiscard]] cudaPointerAttributes attributes_of(const void* pointer);

cudaError_t copy(const char* call, void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind);

/// See Note [Values]. Both take device memory, and nothing stands for zeros.
[[nodiscard]] Values read_values(const void* start, std::size_t bytes);
void write_values(const void* start, std::size_t bytes, Values values);
void forget_values();
/// Whether bytes of this size are really in device memory.
[[nodiscard]] bool holds_values(std::size_t bytes);
/// Whether everything is, so that a dropped kernel would be a wrong result.
[[nodiscard]] bool holds_all_values();

} // namespace dt::stand_in
