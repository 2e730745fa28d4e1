#pragma once

#include <functional>

#include "dt/engine.h"

// These functions deal with a GPU that has less memory than was planned.
namespace dt::examples {

/// Gives false on the CPU and in a rehearsal, where running out is final.
[[nodiscard]] bool may_recover(const Engine& engine);

/// Throws `error` again, with the flags that would do.
[[noreturn]] void give_up(Engine& engine, const c10::OutOfMemoryError& error);

/// Runs `work` until the device's memory suffices. Each time that it does not, the weight cache shrinks, and once that
/// is gone `ask_less` is called, which returns false if it cannot. `work` must be safe to repeat on this rank alone.
void repeat_until_it_fits(Engine& engine, const std::function<void()>& work,
                          const std::function<bool()>& ask_less = {});

} // namespace dt::examples
