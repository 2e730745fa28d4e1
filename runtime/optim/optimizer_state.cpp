#include "runtime/optim/optimizer_state.h"

#include <string>

#include "dt/errors.h"
#include "offload/kernels/moment_codes.h"

namespace dt::runtime {
namespace {

static_assert(partition::kAlignment % offload::codes::kBlock == 0, "no block may span two parameters or two ranks");

std::string name_of(StateType type) {
  switch (type) {
    case StateType::Fp32:
      return "Fp32";
    case StateType::EightBit:
      return "EightBit";
    case StateType::EightBitSr:
      return "EightBitSr";
  }
  throw InputError("AdamW's state must be StateType::Fp32, EightBit or EightBitSr.");
}

} // namespace

std::vector<StateArray> moment_arrays(StateType type) {
  if (type == StateType::Fp32) {
    return {{"exp_avg"}, {"exp_avg_sq"}};
  }
  return {{"exp_avg", at::kChar},
          {"exp_avg_sq", at::kByte},
          {"exp_avg_scale", at::kFloat, offload::codes::kBlock},
          {"exp_avg_sq_scale", at::kFloat, offload::codes::kBlock}};
}

bool keeps_masters(StateType type, at::ScalarType weights) {
  if (type == StateType::EightBitSr && weights == at::kHalf) {
    throw InputError(
        "the optimizer state 8bit_sr rounds bf16 weights, but these are fp16. Pass --mixed_precision bf16, or "
        "--optimizer_state 8bit.");
  }
  return weights != at::kFloat && type != StateType::EightBitSr;
}

void check_state_types(const std::vector<AdamW>& groups) {
  for (const AdamW& group : groups) {
    if (name_of(group.state) != name_of(groups.front().state)) {
      throw InputError("one optimizer's groups ask for the states " + name_of(groups.front().state) + " and " +
                       name_of(group.state) + ". Give them all the same, or prepare an optimizer for each.");
    }
  }
}

void check_state_unchanged(const std::vector<AdamW>& groups, StateType prepared) {
  for (const AdamW& group : groups) {
    if (group.state != prepared) {
      throw InputError("AdamW's state was changed from " + name_of(prepared) + " to " + name_of(group.state) +
                       " after Engine::prepare, which fixes it. Set it before.");
    }
  }
}

} // namespace dt::runtime
