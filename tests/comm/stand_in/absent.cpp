#include "tests/comm/nccl_stand_in.h"

namespace dt::nccl_stand_in {

bool install(const Options& /*options*/) {
  return false;
}

Counts counts() {
  return {};
}

} // namespace dt::nccl_stand_in
