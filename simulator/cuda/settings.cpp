#include "simulator/cuda/settings.h"

#include <cuda.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace dt::stand_in {
namespace {

int number(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  if (text == nullptr) {
    return otherwise;
  }
  int value = 0;
  const auto [end, error] = std::from_chars(text, text + std::strlen(text), value);
  if (error != std::errc() || *end != '\0' || value < 0) {
    std::fprintf(stderr, "error: %s cannot be \"%s\": give a whole number.\n", variable, text);
    std::_Exit(2);
  }
  return value;
}

} // namespace

const Settings& settings() {
  // It is never destroyed, since libraries call CUDA from their own destructors.
  static const auto* const read = [] {
    const char* log = std::getenv("CUDA_STAND_IN_LOG");
    return new Settings{.cards = std::min(number("CUDA_STAND_IN_CARDS", 1), kMostCards),
                        .capability = number("CUDA_STAND_IN_CAPABILITY", 86),
                        .driver = number("CUDA_STAND_IN_DRIVER", CUDA_VERSION),
                        .memory_bytes = number("CUDA_STAND_IN_MEMORY_MIB", 12288) * kMiB,
                        .context_bytes = number("CUDA_STAND_IN_CONTEXT_MIB", 384) * kMiB,
                        .pinned_bytes = number("CUDA_STAND_IN_PINNED_MIB", 1 << 30) * kMiB,
                        .workspace_bytes = number("CUDA_STAND_IN_WORKSPACE_MIB", 0) * kMiB,
                        .value_bytes = number("CUDA_STAND_IN_VALUE_MIB", 0) * kMiB,
                        .virtual_memory = number("CUDA_STAND_IN_VIRTUAL_MEMORY", 1) != 0,
                        .overcommit = number("CUDA_STAND_IN_OVERCOMMIT", 0) != 0,
                        .thin_host = number("CUDA_STAND_IN_THIN_HOST", 0) != 0,
                        .log = log != nullptr ? log : ""};
  }();
  return *read;
}

/// dt looks this up to learn that it runs on the stand-in, and which operators it is to compute.
extern "C" std::size_t dt_stand_in_value_bytes() {
  return settings().value_bytes;
}

} // namespace dt::stand_in
