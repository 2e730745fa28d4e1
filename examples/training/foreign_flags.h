#pragma once

#include <cstdint>

#include "examples/support/flags.h"

// These functions deal with the flags of diffusers' scripts that dt does not act on.
namespace dt::examples {

/// The DreamBooth scripts' include the shared ones.
enum class ForeignFlags : std::uint8_t { Shared, DreamBooth };

void describe_foreign_flags(ForeignFlags which, boost::program_options::options_description& all);

/// Refuses those that would change the result, and leaves a note for each of the others.
void answer_foreign_flags(Flags& flags);

} // namespace dt::examples
