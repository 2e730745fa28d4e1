#pragma once

#include <string>

namespace dt::comm::nccl {

/// The dt_nccl_probe that came with this code, be that in a program, in libdt or in the Python extension. Empty if
/// there is none.
[[nodiscard]] const char* probe_path();

/// An LD_LIBRARY_PATH with which a child loads the very LibTorch, CUDA runtime and NCCL that this process has.
[[nodiscard]] std::string child_library_path();

} // namespace dt::comm::nccl
