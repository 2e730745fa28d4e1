#pragma once

#include "partition/bucket.h"
#include "partition/rank_context.h"

// The lower layers' types that every part of the runtime speaks of.
namespace dt::runtime {

using offload::Purpose;
using offload::Range;
using partition::Bucket;
using partition::Gate;
using partition::Parameter;
using partition::RankContext;

} // namespace dt::runtime
