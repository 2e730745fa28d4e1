#pragma once

namespace dt::comm::nccl {

// The probe's child gets its rank, the number of ranks and its device's index as arguments, and a packet socket as this
// descriptor. Each packet starts with its kind. The parent sends one, an Id, to every child but rank 0's.
inline constexpr int kProbeSocket = 3;
inline constexpr int kLongestPacket = 2048;

enum class Packet : char {
  Id = 'I',      // NCCL's unique id follows.
  Works = 'W',   // The child then stays until it is killed, since others may still be reading its memory.
  Fails = 'F',   // The reason follows.
  Unknown = 'U', // The reason follows.
};

} // namespace dt::comm::nccl
