// LibTorch tells its observers that memory has run out, but gives them no way to have the allocation tried again. An
// allocator of dt's own would have to pass on some fifty virtual functions, which differ in every release. So
// LibTorch's own allocator gets a copy of its table of virtual functions, with one entry changed.

#include "offload/cuda/allocations.h"

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>

#include <array>
#include <bit>
#include <cstring>

#include "base/text.h"
#include "offload/shortage.h"

namespace dt::offload::cuda {
namespace {

/// By the Itanium ABI, which Linux follows on x86-64 and on Arm, a member function takes its object as an argument.
using Allocate = c10::DataPtr (*)(c10::Allocator* self, std::size_t bytes);
/// A table's functions come after the offset to the whole object and the type's description.
constexpr std::size_t kTableHeader = 2;
constexpr std::size_t kMostTableEntries = 128;

Allocate own_allocate = nullptr;

void check_tensor_limit(std::int64_t bytes) {
  if (const auto limit = allocations().tensor_limit) {
    const std::int64_t used =
        c10::cuda::CUDACachingAllocator::getDeviceStats(c10::cuda::current_device()).allocated_bytes[0].current;
    TORCH_CHECK_WITH(OutOfMemoryError, used + bytes <= *limit, "CUDA out of memory. Tried to allocate ",
                     format_bytes(bytes), " with ", format_bytes(used), " of ", format_bytes(*limit), " in use.");
  }
}

c10::DataPtr allocate_or_ask(c10::Allocator* self, std::size_t bytes) {
  while (true) {
    try {
      check_tensor_limit(static_cast<std::int64_t>(bytes));
      c10::DataPtr memory = own_allocate(self, bytes);
      if (allocations().observer) {
        allocations().observer();
      }
      return memory;
    } catch (const c10::OutOfMemoryError&) {
      if (!relieve(static_cast<std::int64_t>(bytes))) {
        ++allocations().refusals;
        throw;
      }
    }
  }
}

void take_over(c10::Allocator& allocator) {
  static std::array<void*, kMostTableEntries> table;
  void**& functions = *reinterpret_cast<void***>(&allocator);
  std::memcpy(static_cast<void*>(table.data()), static_cast<const void*>(functions - kTableHeader), sizeof(table));
  // A pointer to a virtual function holds its offset in the table, plus 1 on x86-64.
  const std::size_t offset = std::bit_cast<std::array<std::size_t, 2>>(&c10::Allocator::allocate)[0];
  void*& entry = table.at(kTableHeader + (offset / sizeof(void*)));
  own_allocate = reinterpret_cast<Allocate>(entry);
  entry = reinterpret_cast<void*>(&allocate_or_ask);
  functions = table.data() + kTableHeader;
}

} // namespace

Allocations& allocations() {
  static auto* const only = [] { // Tensors may be made after static destructors have run.
    take_over(*c10::cuda::CUDACachingAllocator::get());
    return new Allocations;
  }();
  return *only;
}

} // namespace dt::offload::cuda
