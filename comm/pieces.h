#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace dt::comm {

/// A piece holds elements of a buffer, from `offset` on, in a contiguous CPU tensor of their own.
struct Piece {
  std::int64_t offset = 0;
  at::Tensor values;
};

/// A buffer that is nowhere whole: its pieces ascend without overlap, and all between them is zeros.
using Pieces = std::span<const Piece>;

/// Copies the buffer's bytes from byte `begin` on.
void copy_from(Pieces pieces, std::size_t begin, std::span<std::byte> into);

/// Fills `into` with `scale` times the sum of `terms`, as Communicator::reduce_scatter takes it. Term `own` is the
/// buffer from byte `begin` on, whatever its entry says. The entries are used up.
void sum_with(Pieces pieces, std::size_t begin, std::span<const void*> terms, int own, at::ScalarType dtype,
              float scale, std::span<std::byte> into);

} // namespace dt::comm
