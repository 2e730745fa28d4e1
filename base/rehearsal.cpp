#include "dt/rehearsal.h"

#include <cstdlib>

namespace dt {

bool rehearsing() {
  return std::getenv("DT_REHEARSAL") != nullptr;
}

bool dry_run() {
  return std::getenv("DT_DRY_RUN") != nullptr;
}

} // namespace dt
