#include "tests/fuzz/harness.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "dt/errors.h"

namespace dt::fuzz {
namespace {

namespace fs = std::filesystem;

class Scratch {
 public:
  Scratch() : folder_((fs::temp_directory_path() / "dt-fuzz-XXXXXX").string()) {
    require(mkdtemp(folder_.data()) != nullptr, "a scratch folder can be made");
  }
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[nodiscard]] fs::path folder() const { return folder_; }

 private:
  std::string folder_;
};

} // namespace

Files files_in(std::string_view input) {
  Files files;
  while (!input.empty()) {
    const std::string_view part = input.substr(0, input.find("\n\f"));
    const std::string_view name = part.substr(0, part.find('\n'));
    files[std::string(name)] = part.substr(std::min(part.size(), name.size() + 1));
    input.remove_prefix(std::min(input.size(), part.size() + 2));
  }
  return files;
}

fs::path lay_out(const Files& files) {
  static const Scratch scratch;
  for (const fs::directory_entry& entry : fs::directory_iterator(scratch.folder())) {
    fs::remove(entry.path());
  }
  for (const auto& [name, bytes] : files) {
    if (!name.starts_with('.') &&
        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789._") == std::string::npos) {
      std::ofstream(scratch.folder() / name, std::ios::binary) << bytes;
    }
  }
  return scratch.folder();
}

void accept_or_refuse(const std::function<void()>& parse) {
  try {
    parse();
  } catch (const InputError& error) {
    require(*error.what() != '\0', "a refusal gives its cause");
  }
}

void require(bool condition, const char* claim) {
  if (!condition) {
    throw std::logic_error(std::string("it is not so that ") + claim);
  }
}

} // namespace dt::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  dt::fuzz::try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
