// An event file is a run of records: a length, its checksum, an Event in Protocol Buffers' encoding, and its checksum.
// The field numbers are those of TensorBoard's event.proto, summary.proto and tensor.proto.

#include "examples/services/tensorboard.h"

#include <fmt/format.h>
#include <unistd.h>
#include <boost/crc.hpp>

#include <bit>
#include <chrono>
#include <system_error>

namespace dt::examples {
namespace {

template <typename Number>
std::string little_endian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) {
    bytes += static_cast<char>(number | 0x80);
  }
  return bytes + static_cast<char>(number);
}

std::string whole(int field, std::int64_t number) {
  return varint(field << 3) + varint(number);
}

std::string real(int field, double number) {
  return varint(field << 3 | 1) + little_endian(number);
}

std::string real(int field, float number) {
  return varint(field << 3 | 5) + little_endian(number);
}

/// Encodes a string, or a message within a message.
std::string nested(int field, const std::string& bytes) {
  return varint(field << 3 | 2) + varint(bytes.size()) + bytes;
}

std::string checksum(const std::string& bytes) {
  boost::crc_optimal<32, 0x1EDC6F41, 0xFFFFFFFF, 0xFFFFFFFF, true, true> castagnoli;
  castagnoli.process_bytes(bytes.data(), bytes.size());
  return little_endian<std::uint32_t>(std::rotr<std::uint32_t>(castagnoli.checksum(), 15) + 0xA282EAD8U);
}

std::int64_t microseconds_now() {
  using namespace std::chrono;
  return duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
}

enum EventField : std::uint8_t { WallTime = 1, Step = 2, FileVersion = 3, Summary = 5, SessionLog = 7 };
enum ValueField : std::uint8_t { Tag = 1, SimpleValue = 2, PngImage = 4, Tensor = 8, Metadata = 9 };

/// Encodes one entry of a Summary.
std::string value(const std::string& tag, const std::string& content) {
  return nested(1, nested(Tag, tag) + content);
}

} // namespace

EventFile::EventFile(const std::filesystem::path& folder, std::int64_t first_step) {
  // Files are read in the order of their names.
  const std::int64_t now = microseconds_now();
  path_ = folder / fmt::format("events.out.tfevents.{}.{:06}.{}", now / 1'000'000, now % 1'000'000, getpid());
  std::filesystem::create_directories(folder);
  file_.open(path_, std::ios::binary);
  add(0, nested(FileVersion, "brain.Event:2"));
  constexpr int kStatusStart = 1;
  add(first_step, nested(SessionLog, whole(1, kStatusStart)));
}

void EventFile::add_scalars(std::int64_t step, const std::map<std::string, double>& scalars) {
  std::string values;
  for (const auto& [tag, number] : scalars) {
    values += value(tag, real(SimpleValue, static_cast<float>(number)));
  }
  add(step, nested(Summary, values));
}

void EventFile::add_png(std::int64_t step, const std::string& tag, const std::string& png) {
  const auto size_at = [&](std::size_t start) {
    std::int64_t size = 0;
    for (const char byte : png.substr(start, 4)) {
      size = size << 8 | static_cast<unsigned char>(byte);
    }
    return size;
  };
  // The fields are height, width, channels and the file, whose first chunk holds the sizes.
  const std::string image = whole(1, size_at(20)) + whole(2, size_at(16)) + whole(3, 3) + nested(4, png);
  add(step, nested(Summary, value(tag, nested(PngImage, image))));
}

void EventFile::add_text(std::int64_t step, const std::string& tag, const std::string& text) {
  constexpr int kTypeString = 7;
  // The fields are type, shape and content, and then the name of the plug-in that shows it.
  const std::string tensor = whole(1, kTypeString) + nested(2, "") + nested(8, text);
  add(step, nested(Summary, value(tag, nested(Tensor, tensor) + nested(Metadata, nested(1, nested(1, "text"))))));
}

void EventFile::add(std::int64_t step, const std::string& content) {
  const std::string event = real(WallTime, static_cast<double>(microseconds_now()) / 1e6) + whole(Step, step) + content;
  const std::string length = little_endian<std::uint64_t>(event.size());
  if (!(file_ << length + checksum(length) + event + checksum(event) << std::flush)) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_.string());
  }
}

} // namespace dt::examples
