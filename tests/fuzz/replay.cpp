// Gives a target every file in a folder, without a fuzzer.

#include <fstream>
#include <iostream>
#include <iterator>

#include "tests/fuzz/harness.h"

int main(int argc, char** argv) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(argc == 2 ? argv[1] : "")) {
    std::cerr << entry.path() << '\n';
    std::ifstream file(entry.path(), std::ios::binary);
    dt::fuzz::try_input(std::string(std::istreambuf_iterator<char>(file), {}));
    ++count;
  }
  return count > 0 ? 0 : 1;
}
