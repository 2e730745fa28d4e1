#include "examples/support/read_ahead.h"

#include <ATen/Parallel.h>
#include <dlfcn.h>

namespace dt::examples {

// at::set_num_threads would reach the threads that start later, too. So this asks the libraries that LibTorch brought.
void run_operators_serially() {
  at::get_num_threads(); // Its first call sets a thread up, which would undo what follows.
  if (void* set_threads = ::dlsym(RTLD_DEFAULT, "omp_set_num_threads")) {
    reinterpret_cast<void (*)(int)>(set_threads)(1);
  }
  if (void* set_threads = ::dlsym(RTLD_DEFAULT, "MKL_Set_Num_Threads_Local")) {
    reinterpret_cast<int (*)(int)>(set_threads)(1);
  }
}

} // namespace dt::examples
