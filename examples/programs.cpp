#include "examples/programs.h"

#include "examples/train_controlnet/train_controlnet.h"
#include "examples/train_dreambooth/train_dreambooth.h"

namespace dt::examples {

std::vector<Program> built_in_programs() {
  return {train_controlnet_program(), train_dreambooth_program()};
}

} // namespace dt::examples
