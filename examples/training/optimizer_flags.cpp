#include "examples/training/optimizer_flags.h"

#include <fmt/format.h>
#include <boost/algorithm/string/case_conv.hpp>

namespace dt::examples {
namespace {

/// diffusers' scripts warn of a rate up to this one.
constexpr double kLowProdigyRate = 0.1;

StateType read_state_type(const Flags& flags) {
  using enum StateType;
  const auto state = flags.choice<StateType>(
      "optimizer_state", {{"fp32", Fp32}, {"8bit", EightBit}, {"8bit_sr", EightBitSr}, {"fp32_sr", Fp32Sr}});
  if (!flags.given("use_8bit_adam") || state == EightBit || state == EightBitSr) {
    return state;
  }
  if (flags.given("optimizer_state")) {
    Flags::refuse("use_8bit_adam", fmt::format("and --optimizer_state {} contradict each other. Leave one out.",
                                               flags.text("optimizer_state")));
  }
  return EightBit;
}

std::string read_rule(const Flags& flags) {
  std::string rule = boost::algorithm::to_lower_copy(flags.text("optimizer"));
  if (rule != AdamW().rule && rule != Adafactor::kRule && rule != Prodigy::kRule) {
    Flags::refuse("optimizer", flags.text("optimizer") + " is not supported. Choose AdamW, Adafactor or Prodigy.");
  }
  if (flags.given("use_adafactor")) {
    if (flags.given("optimizer") && rule != Adafactor::kRule) {
      Flags::refuse("use_adafactor",
                    fmt::format("and --optimizer {} contradict each other. Leave one out.", flags.text("optimizer")));
    }
    rule = Adafactor::kRule;
  }
  return rule;
}

double read_beta(const Flags& flags, const char* name) {
  if (flags.number(name, 0) >= 1) {
    Flags::refuse(name, "must be below 1.");
  }
  return flags.number(name);
}

bool read_truth(const Flags& flags, const char* name) {
  const std::string word = boost::algorithm::to_lower_copy(flags.text(name));
  if (word != "true" && word != "1" && word != "false" && word != "0" && !word.empty()) {
    Flags::refuse(name, fmt::format(R"(cannot be "{}". Pass True or False.)", flags.text(name)));
  }
  return word == "true" || word == "1";
}

ProdigyOptions read_prodigy(Flags& flags) {
  if (flags.number("adam_epsilon") <= 0) {
    Flags::refuse("adam_epsilon", "must be above 0 for Prodigy.");
  }
  if (const double rate = flags.number("learning_rate"); rate <= kLowProdigyRate) {
    flags.note(fmt::format(
        "Prodigy multiplies its own step size by --learning_rate, which is only {}. It is meant to be 1.", rate));
  }
  return {.beta3 = flags.has("prodigy_beta3") ? std::optional(read_beta(flags, "prodigy_beta3")) : std::nullopt,
          .decouple = read_truth(flags, "prodigy_decouple"),
          .use_bias_correction = read_truth(flags, "prodigy_use_bias_correction"),
          .safeguard_warmup = read_truth(flags, "prodigy_safeguard_warmup")};
}

} // namespace

OptimizerOptions read_optimizer(Flags& flags) {
  OptimizerOptions options{.lr = flags.number("learning_rate", 0),
                           .beta1 = read_beta(flags, "adam_beta1"),
                           .beta2 = read_beta(flags, "adam_beta2"),
                           .eps = flags.number("adam_epsilon", 0),
                           .weight_decay = flags.number("adam_weight_decay", 0),
                           .state = read_state_type(flags),
                           .rule = read_rule(flags)};
  if (options.state == StateType::Fp32Sr) {
    if (options.rule != Adafactor::kRule) {
      Flags::refuse("optimizer_state", "fp32_sr is Adafactor's. Pass --optimizer Adafactor, or 8bit_sr for AdamW.");
    }
  } else if (options.rule != AdamW().rule && options.state != StateType::Fp32) {
    Flags::refuse(flags.given("use_8bit_adam") ? "use_8bit_adam" : "optimizer_state",
                  "asks for 8-bit state, which only AdamW has. Leave it out, or train with AdamW.");
  }
  if (options.rule == Prodigy::kRule) {
    options.prodigy = read_prodigy(flags);
  } else {
    flags.unneeded({"prodigy_beta3", "prodigy_decouple", "prodigy_use_bias_correction", "prodigy_safeguard_warmup"},
                   "only --optimizer Prodigy reads it");
  }
  if (options.rule == Adafactor::kRule) {
    flags.unneeded({"adam_beta1", "adam_beta2", "adam_epsilon"}, "only AdamW and Prodigy read it");
    return Adafactor{.lr = options.lr, .weight_decay = options.weight_decay, .state = options.state};
  }
  return options;
}

} // namespace dt::examples
