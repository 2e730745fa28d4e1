#include "examples/support/out_of_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <iostream>

#include "dt/plan.h"
#include "dt/rehearsal.h"

namespace dt::examples {

/// A smaller budget leaves room for other programs; no cache leaves room inside it, for workspaces and fragments.
void give_up(Engine& engine, const c10::OutOfMemoryError& error) {
  const std::int64_t budget = engine.config().device_memory.value_or(0);
  const std::int64_t less = std::clamp(engine.memory().device["cached weights"], budget / 8, budget / 2);
  C10_THROW_ERROR(OutOfMemoryError,
                  fmt::format("{}\nThe device has less room than was planned for. Run again, or resume, with "
                              "--device_memory {}MiB --weight_cache 0.",
                              error.what_without_backtrace(), (budget - less) >> 20));
}

bool may_recover(const Engine& engine) {
  return !rehearsing() && !engine.device().is_cpu();
}

void repeat_until_it_fits(Engine& engine, const std::function<void()>& work, const std::function<bool()>& ask_less) {
  while (true) {
    try {
      work();
      return;
    } catch (const c10::OutOfMemoryError& error) {
      if (!may_recover(engine)) {
        throw;
      }
      if (!make_room(engine) && !(ask_less && ask_less())) {
        give_up(engine, error);
      }
      std::cerr << fmt::format("dt: rank {} ran out of device memory, and repeats its work with less.\n",
                               engine.rank());
    }
  }
}

} // namespace dt::examples
