#pragma once

#include <functional>

namespace dt::launcher {

/// Calls `become_mpirun` in a child process, where it may also throw, and returns the job's exit status.
///
/// mpirun answers SIGINT and SIGTERM by killing its ranks within two seconds, which is too soon to save. So it never
/// sees them: the first goes to the ranks, which may take their time, and a later SIGINT kills them.
[[nodiscard]] int supervise(const std::function<void()>& become_mpirun);

} // namespace dt::launcher
