#pragma once

#include <cstdint>
#include <functional>

namespace dt {

/// Like ThreadPool::for_each, on the threads that LibTorch's CPU operators use. Those spin between operators, so any
/// other thread would have to fight them for a core. Call it only from the thread that runs the model: each caller gets
/// a team of its own.
void for_each_on_team(std::int64_t count, const std::function<void(std::int64_t)>& task);

} // namespace dt
