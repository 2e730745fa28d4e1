#pragma once

namespace dt {

/// Tells whether this process is the one that dt::plan has started to rehearse a run. There tensors on the device have
/// shapes but no values, and the program must write no file and reach no network.
[[nodiscard]] bool rehearsing();

/// Tells whether dt_launch was given `--dry_run`: the program should plan, say so, and train nothing.
[[nodiscard]] bool dry_run();

} // namespace dt
