// Lets libFuzzer follow code that GCC has compiled, so that what is fuzzed is built as the product is. GCC calls a hook
// in every block, and libFuzzer takes any counters that lie in a section of this name.

#include <array>
#include <cstdint>

namespace {

[[gnu::section("__libfuzzer_extra_counters"), gnu::used]] alignas(64) std::array<std::uint8_t, 1 << 16> counters;

} // namespace

extern "C" {

void __wrap___sanitizer_cov_trace_pc() {
  const auto block = reinterpret_cast<std::uintptr_t>(__builtin_return_address(0));
  ++counters[(block * 0x9e3779b97f4a7c15) >> 48];
}

void __sanitizer_cov_trace_cmpf(float /*left*/, float /*right*/) {}
void __sanitizer_cov_trace_cmpd(double /*left*/, double /*right*/) {}

} // extern "C"
