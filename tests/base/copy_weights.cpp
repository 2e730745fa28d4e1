// copy_weights FROM TO MAX_SHARD_SIZE: lets test_safetensors.py put files through dt::Weights.

#include <dt/errors.h>
#include <dt/weights.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: copy_weights FROM TO MAX_SHARD_SIZE\n";
    return 1;
  }
  try {
    dt::Weights::open(argv[1]).save(argv[2], {.max_shard_size = std::stoll(argv[3])});
  } catch (const dt::InputError& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
  return 0;
}
