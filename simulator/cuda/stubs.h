#pragma once

#include "simulator/cuda/cards.h"

// For the many functions whose arguments hardly matter. Each gets its name from an assembler label, so that it cannot
// clash with a vendor's prototype. All of NVIDIA's libraries return 0 for success, and the runtime and the driver
// number their errors alike.

// NOLINTBEGIN(bugprone-macro-parentheses)

/// Returns `result`, which may use the parameters that follow it.
#define DT_RETURNS(name, result, ...)         \
  int stub_of_##name(__VA_ARGS__) asm(#name); \
  int stub_of_##name(__VA_ARGS__) {           \
    return static_cast<int>(result);          \
  }

#define DT_SUCCEEDS(name) DT_RETURNS(name, enter_driver(#name))

/// Writes `value` through the parameter named `out`.
#define DT_ANSWERS(name, value, ...) DT_RETURNS(name, (*out = (value), enter_driver(#name)), __VA_ARGS__)

/// Writes a new handle through its first argument.
#define DT_MAKES(name) DT_RETURNS(name, (*out = new_handle(), enter_context(#name)), void** out)

// NOLINTEND(bugprone-macro-parentheses)
