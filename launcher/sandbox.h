#pragma once

#include <string>
#include <vector>

namespace dt::launcher {

/// Keeps this process, and all that it starts, from changing the user's files or reaching a service. It must have one
/// thread. Throws InputError if the system offers no way.
///
/// The process gets a view of the file system in which all writes go to memory and vanish with it, and a network of its
/// own. Where namespaces are forbidden, as in most containers, it may write only to one temporary folder, and connect
/// nowhere over TCP if it is a single rank. The script's `arguments` hint at where it will write.
void enter_sandbox(const std::vector<std::string>& arguments, bool has_ranks);

} // namespace dt::launcher
