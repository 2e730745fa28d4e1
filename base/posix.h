#pragma once

#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <utility>
#include <vector>

// For those who start a process or hold a lock. This header needs no library.
namespace dt {

/// Owns a file descriptor, or the negative number of a call that failed.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    if (number_ >= 0) {
      ::close(number_);
    }
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

/// An error counts as the end.
[[nodiscard]] inline std::string read_to_end(const Descriptor& source) {
  std::string text;
  std::array<char, 1024> piece{};
  while (true) {
    const ssize_t got = ::read(source.number(), piece.data(), piece.size());
    if (got > 0) {
      text.append(piece.data(), got);
    } else if (got == 0 || errno != EINTR) {
      return text;
    }
  }
}

/// Arguments or an environment for posix_spawn. Valid while `texts` is unchanged.
[[nodiscard]] inline std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  for (std::string& text : texts) {
    pointers.push_back(text.data());
  }
  pointers.push_back(nullptr);
  return pointers;
}

} // namespace dt
