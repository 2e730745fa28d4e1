#pragma once

#include <memory>

#include "dt/engine.h"

namespace dt::runtime {

/// How the public API's other parts reach behind its handles.
struct Access {
  [[nodiscard]] static std::shared_ptr<Core>& core(Engine& engine) { return engine.core_; }
  [[nodiscard]] static ShardedOptimizer& set(const Optimizer& optimizer) { return optimizer.set(); }
};

} // namespace dt::runtime
