#include "dt/rehearsal.h"

#include <cstdlib>

namespace dt {

bool rehearsing() {
  return std::getenv("DT_REHEARSAL") != nullptr;
}

} // namespace dt
