#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "examples/support/flags.h"

// These functions deal with the flags of diffusers' scripts that dt does not act on.
namespace dt::examples {

/// The DreamBooth scripts' include the shared ones.
enum class ForeignFlags : std::uint8_t { Shared, DreamBooth };

enum class Takes : std::uint8_t { Nothing, Integer, Number, Text, Texts };

/// This is a flag of another trainer, with the reason why dt does not act on it.
struct ForeignFlag {
  const char* name;
  Takes takes;
  const char* reason;
  ForeignFlags owner = ForeignFlags::Shared;
};

void declare(const ForeignFlag& flag, const std::string& help, FlagGroup& group);
void describe_table(const std::string& title, std::span<const ForeignFlag> table, ForeignFlags which,
                    boost::program_options::options_description& all);

void describe_foreign_flags(ForeignFlags which, boost::program_options::options_description& all);

/// Refuses those that would change the result, and leaves a note for each of the others.
void answer_foreign_flags(Flags& flags);

} // namespace dt::examples
