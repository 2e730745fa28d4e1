#pragma once

#include <memory>

#include "dt/engine.h"

namespace dt::runtime {

/// How the public API's other parts reach behind its handles.
struct Access {
  [[nodiscard]] static std::shared_ptr<EngineImpl>& impl(Engine& engine) { return engine.impl_; }
  [[nodiscard]] static std::shared_ptr<EngineImpl> impl(const Optimizer& optimizer) { return optimizer.impl(); }
  [[nodiscard]] static ShardedOptimizer& sharded(const Optimizer& optimizer) { return optimizer.sharded(); }
};

} // namespace dt::runtime
