#pragma once

#include "examples/support/flags.h"
#include "examples/training/foreign_flags.h"

// These functions deal with the flags of kohya's trainers (sd-scripts) that dt does not have under the same name.
namespace dt::examples {

void describe_kohya_flags(ForeignFlags which, boost::program_options::options_description& all);

/// Gives the value of each flag that has another name here to that one, and leaves a note for each that is not needed.
/// Throws one InputError for all that would change the result, with what to pass in the place of each.
void answer_kohya_flags(ForeignFlags which, Flags& flags);

} // namespace dt::examples
