#pragma once

#include <ATen/core/stack.h>

namespace dt::sim {

/// Runs aten::mm or aten::addmm on a stack of CPU tensors, if it is a large bf16 product and the processor has no
/// instructions for that. It is taken in fp32 and rounded once, as tensor cores do, at five times LibTorch's speed.
/// Otherwise returns false and leaves the stack alone, so that small models give the CPU's very bits.
[[nodiscard]] bool multiply_widened(torch::jit::Stack& stack);

} // namespace dt::sim
