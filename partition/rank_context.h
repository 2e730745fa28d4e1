#pragma once

#include "comm/communicator.h"
#include "comm/world.h"
#include "offload/device.h"
#include "offload/host_worker.h"
#include "offload/memory.h"
#include "offload/timeline.h"
#include "partition/sequencer.h"

namespace dt::partition {

/// What the parts of one rank's engine work with. The engine's core owns all of it.
struct RankContext {
  /// Its collectives, like the communicator's, are called only from tasks of the sequencer.
  comm::World& world;
  comm::Communicator& communicator;
  Sequencer& sequencer;
  offload::Device& device;
  offload::Memory& memory;
  offload::HostWorker& worker;
  offload::Timeline& timeline;
};

} // namespace dt::partition
