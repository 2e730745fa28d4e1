#pragma once

#include <string>

namespace dt::comm::nccl {

/// Finds the dt_nccl_probe that came with this program, libdt or Python extension. The result is empty if
/// there is none.
[[nodiscard]] const char* probe_path();

/// Returns an LD_LIBRARY_PATH with which a child loads the very LibTorch, CUDA runtime and NCCL that this process has.
[[nodiscard]] std::string child_library_path();

} // namespace dt::comm::nccl
