// cuDNN's graph API and its batch norm. Every graph has one engine, and a convolution also a fallback, which needs no
// workspace.

#include <cudnn_graph.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <span>
#include <vector>

#include "simulator/cuda/log.h"
#include "simulator/cuda/memory.h"
#include "simulator/cuda/settings.h"
#include "simulator/cuda/stubs.h"

namespace dt::stand_in {

/// It remembers its attributes. The two flags pass from a descriptor to those that are made of it.
struct Descriptor {
  std::map<int, std::vector<std::byte>> attributes;
  bool convolves = false;
  bool fallback = false;
};

namespace {

std::size_t bytes_of(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_BOOLEAN:
    case CUDNN_TYPE_CHAR:
      return 1;
    case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_INT64:
    case CUDNN_TYPE_DOUBLE:
    case CUDNN_TYPE_VOID_PTR:
    case CUDNN_TYPE_BACKEND_DESCRIPTOR:
      return 8;
    default:
      return 4;
  }
}

/// Under cuDNN's own limit, the engine takes all that it may.
std::size_t workspace_of(const Descriptor& plan) {
  const char* limit = std::getenv("CUDNN_CONV_WSCAP_DBG");
  const std::size_t wanted = plan.convolves && !plan.fallback ? settings().workspace_bytes : 0;
  return limit != nullptr ? std::min<std::size_t>(wanted, std::strtoull(limit, nullptr, 10) * kMiB) : wanted;
}

void set_attribute(Descriptor& descriptor, int name, cudnnBackendAttributeType_t type, std::int64_t count,
                   const void* values) {
  const auto* bytes = static_cast<const std::byte*>(values);
  descriptor.attributes[name].assign(bytes, bytes + (count * bytes_of(type)));
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    for (const Descriptor* part : std::span(static_cast<Descriptor* const*>(values), count)) {
      descriptor.convolves |= part != nullptr && part->convolves;
      descriptor.fallback |= part != nullptr && part->fallback;
    }
  } else if (name == CUDNN_ATTR_ENGINEHEUR_MODE) {
    descriptor.fallback = *static_cast<const cudnnBackendHeurMode_t*>(values) == CUDNN_HEUR_MODE_FALLBACK;
  }
}

/// Returns how many values there are, and writes as many as there is `room` for.
std::int64_t get_attribute(const Descriptor& descriptor, int name, cudnnBackendAttributeType_t type, std::int64_t room,
                           void* values) {
  room = values != nullptr ? room : 0;
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    if (name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES) {
      return 0;
    }
    if (room > 0) { // The caller brings an empty descriptor to be filled.
      Descriptor& filled = **static_cast<Descriptor**>(values);
      filled.convolves = descriptor.convolves;
      filled.fallback = descriptor.fallback;
    }
    return 1;
  }
  std::vector<std::byte> bytes;
  if (const auto set = descriptor.attributes.find(name); set != descriptor.attributes.end()) {
    bytes = set->second;
  } else if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32) {
    const bool workspace = name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE;
    const std::size_t engines = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT ? 1 : 0;
    const std::size_t number = workspace ? workspace_of(descriptor) : engines;
    bytes.resize(bytes_of(type));
    std::memcpy(bytes.data(), &number, bytes.size());
  }
  std::copy_n(bytes.begin(), std::min(bytes.size(), room * bytes_of(type)), static_cast<std::byte*>(values));
  return static_cast<std::int64_t>(bytes.size() / bytes_of(type));
}

cudnnStatus_t compute(const char* call) {
  forget_values();
  count(Count::CudnnCalls);
  return enter_context(call) == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_NOT_INITIALIZED;
}

cudnnStatus_t execute(const Descriptor& plan, Descriptor& operands) {
  const std::vector<std::byte>& listed = operands.attributes[CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS];
  const std::span pointers(reinterpret_cast<const void* const*>(listed.data()), listed.size() / sizeof(void*));
  // Attention takes its scale from host memory.
  const auto is_valid = [&](const void* operand) { return plan.convolves ? on_device(operand) : operand != nullptr; };
  if (!std::ranges::all_of(pointers, is_valid)) {
    log_refusal("cudnnBackendExecute", "an operand is not in device memory");
    return CUDNN_STATUS_EXECUTION_FAILED;
  }
  count_peak(Count::LargestWorkspaceBytes, workspace_of(plan));
  return compute("cudnnBackendExecute");
}

int get_and_count(const Descriptor& descriptor, int name, cudnnBackendAttributeType_t type, std::int64_t room,
                  std::int64_t* count, void* values) {
  const std::int64_t found = get_attribute(descriptor, name, type, room, values);
  if (count != nullptr) {
    *count = found;
  }
  return 0;
}

using Pointer = const void*;

} // namespace

DT_MAKES(cudnnCreate)
DT_RETURNS(cudnnDestroy, 0)
DT_RETURNS(cudnnSetStream, 0)
DT_ANSWERS(cudnnGetStream, nullptr, Pointer, void** out)

DT_RETURNS(cudnnBackendCreateDescriptor,
           (*out = new Descriptor{.convolves = type == CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR}, 0), int type,
           Descriptor** out)
DT_RETURNS(cudnnBackendDestroyDescriptor, (delete descriptor, 0), const Descriptor* descriptor)
DT_RETURNS(cudnnBackendSetAttribute, (set_attribute(*descriptor, name, type, count, values), 0), Descriptor* descriptor,
           int name, cudnnBackendAttributeType_t type, std::int64_t count, const void* values)
DT_RETURNS(cudnnBackendGetAttribute, get_and_count(*descriptor, name, type, room, count, values),
           const Descriptor* descriptor, int name, cudnnBackendAttributeType_t type, std::int64_t room,
           std::int64_t* count, void* values)
DT_RETURNS(cudnnBackendFinalize, 0)
DT_RETURNS(cudnnBackendExecute, execute(*plan, *operands), Pointer, const Descriptor* plan, Descriptor* operands)

#define DT_COMPUTES(name) DT_RETURNS(name, compute(#name))
DT_COMPUTES(cudnnBatchNormalizationForwardInference)
DT_COMPUTES(cudnnBatchNormalizationForwardTrainingEx)
DT_COMPUTES(cudnnBatchNormalizationBackwardEx)
DT_ANSWERS(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, 0, Pointer, int, int, Pointer, Pointer, Pointer,
           Pointer, Pointer, std::size_t* out)
DT_ANSWERS(cudnnGetBatchNormalizationBackwardExWorkspaceSize, 0, Pointer, int, int, Pointer, Pointer, Pointer, Pointer,
           Pointer, Pointer, Pointer, std::size_t* out)
DT_ANSWERS(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, 0, Pointer, int, int, Pointer, Pointer,
           std::size_t* out)

} // namespace dt::stand_in
