// cuBLAS and cuBLASLt. The descriptors of the latter need no driver, and are left to the real library.

#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "simulator/cuda/log.h"
#include "simulator/cuda/memory.h"
#include "simulator/cuda/stubs.h"

namespace dt::stand_in {
namespace {

using Pointer = const void*;

constexpr int kCublasNotInitialized = 1;
constexpr int kCublasExecutionFailed = 13;
/// Of cublasLtMatmulHeuristicResult_t, in which zeros mean a usable algorithm without a workspace.
constexpr std::size_t kHeuristicResultBytes = 96;

/// Unlike a kernel's, a product's operands can be seen, so one that is paged out or on the host is refused.
int multiply(const char* call, std::initializer_list<Pointer> operands) {
  if (enter_context(call) != cudaSuccess) {
    return kCublasNotInitialized;
  }
  if (!std::ranges::all_of(operands, [](Pointer operand) { return on_device(operand); })) {
    log_refusal(call, "an operand is not in device memory");
    return kCublasExecutionFailed;
  }
  if (holds_all_values()) {
    log_refusal(call, "the product would compute nothing");
    return kCublasExecutionFailed;
  }
  forget_values();
  count(Count::Products);
  return 0;
}

} // namespace

DT_MAKES(cublasCreate_v2)
DT_RETURNS(cublasDestroy_v2, 0)
DT_RETURNS(cublasSetStream_v2, 0)
DT_RETURNS(cublasSetWorkspace_v2, 0)
DT_RETURNS(cublasSetMathMode, 0)
DT_RETURNS(cublasSetPointerMode_v2, 0)
DT_RETURNS(cublasSetSmCountTarget, 0)
DT_ANSWERS(cublasGetMathMode, 0, Pointer, int* out)
DT_ANSWERS(cublasGetPointerMode_v2, 0, Pointer, int* out)
DT_ANSWERS(cublasLtMatmulAlgoGetHeuristic, (std::memset(best, 0, kHeuristicResultBytes), 1), Pointer, Pointer, Pointer,
           Pointer, Pointer, Pointer, Pointer, int, void* best, int* out)

#define DT_MULTIPLIES(name, ...) DT_RETURNS(name, multiply(#name, {a, b, c}), __VA_ARGS__)
#define DT_GEMM Pointer, int, int, int, int, int, Pointer
DT_MULTIPLIES(cublasSgemm_v2, DT_GEMM, Pointer a, int, Pointer b, int, Pointer, Pointer c)
DT_MULTIPLIES(cublasDgemm_v2, DT_GEMM, Pointer a, int, Pointer b, int, Pointer, Pointer c)
DT_MULTIPLIES(cublasSgemmEx, DT_GEMM, Pointer a, int, int, Pointer b, int, int, Pointer, Pointer c)
DT_MULTIPLIES(cublasGemmEx, DT_GEMM, Pointer a, int, int, Pointer b, int, int, Pointer, Pointer c)
DT_MULTIPLIES(cublasSgemmStridedBatched, DT_GEMM, Pointer a, int, long, Pointer b, int, long, Pointer, Pointer c)
DT_MULTIPLIES(cublasDgemmStridedBatched, DT_GEMM, Pointer a, int, long, Pointer b, int, long, Pointer, Pointer c)
DT_MULTIPLIES(cublasGemmStridedBatchedEx, DT_GEMM, Pointer a, int, int, long, Pointer b, int, int, long, Pointer,
              Pointer c)
DT_MULTIPLIES(cublasSgemv_v2, Pointer, int, int, int, Pointer, Pointer a, int, Pointer b, int, Pointer, Pointer c)
DT_MULTIPLIES(cublasDgemv_v2, Pointer, int, int, int, Pointer, Pointer a, int, Pointer b, int, Pointer, Pointer c)
DT_MULTIPLIES(cublasSdot_v2, Pointer, int, Pointer a, int, Pointer b, int, Pointer c)
DT_MULTIPLIES(cublasDdot_v2, Pointer, int, Pointer a, int, Pointer b, int, Pointer c)
DT_MULTIPLIES(cublasDotEx, Pointer, int, Pointer a, int, int, Pointer b, int, int, Pointer c)
DT_MULTIPLIES(cublasLtMatmul, Pointer, Pointer, Pointer, Pointer a, Pointer, Pointer b, Pointer, Pointer, Pointer,
              Pointer, Pointer c)

} // namespace dt::stand_in
