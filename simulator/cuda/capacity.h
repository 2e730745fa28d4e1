#pragma once

#include <cstddef>

// What is taken of each GPU. Processes that write to one log share their GPUs, and a process that ends, in any way,
// gives back what it took. A GPU's number is the machine's here, whatever CUDA_VISIBLE_DEVICES says.
namespace dt::stand_in {

/// Returns false if the GPU has no room.
[[nodiscard]] bool take_from_card(int card, std::size_t bytes);
void give_back_to_card(int card, std::size_t bytes);
[[nodiscard]] std::size_t free_on_card(int card);

} // namespace dt::stand_in
