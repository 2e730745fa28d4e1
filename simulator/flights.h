#pragma once

#include "simulator/memory.h"

#include <list>
#include <string>
#include <vector>

namespace dt::sim {

using Races = std::vector<std::string>;

/// Asynchronous copies that the host has not waited for. The simulator cannot see the host's loads and stores, so it
/// watches the bytes: a download's destination holds poison (NaN in every floating type) until it lands, and neither
/// that nor an upload's source may change meanwhile. Not thread-safe.
class Flights {
 public:
  /// Reads host memory as the device sees it, with downloads that have not landed.
  void read(const Region& host, std::byte* destination) const;
  /// Lands the copies that use host memory which the device is about to overwrite.
  void make_way(const Region& host, Races& races);

  void start_upload(std::shared_ptr<Block> block, const Region& host, Stamp stamp);
  void start_download(std::shared_ptr<Block> block, const Region& host, Stamp stamp, const std::byte* source);

  void land(const VectorClock& finished, Races& races);

 private:
  struct Flight {
    std::shared_ptr<Block> block; // As in LibTorch's pinned allocator, a freed block outlives its copies.
    Region host;
    Stamp stamp;
    std::size_t digest = 0;       // An upload keeps a digest of what it read.
    std::vector<std::byte> cargo; // A download keeps the bytes that it will deliver.
  };

  template <class Predicate>
  void land_if(Predicate lands, Races& races);

  std::list<Flight> flights_; // No download overlaps another flight.
};

[[nodiscard]] inline std::byte* bytes_at(Address address) {
  return reinterpret_cast<std::byte*>(address); // NOLINT(performance-no-int-to-ptr)
}

} // namespace dt::sim
