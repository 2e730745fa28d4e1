#include "base/program.h"
#include "examples/programs.h"
#include "launcher/launch.h"

int main(int argc, char** argv) {
  return dt::launcher::launch(argc, argv, dt::examples::built_in_programs());
}
