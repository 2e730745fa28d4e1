#include <algorithm>

#include "examples/diffusion/families/spec.h"

// This declares the function that makes a family's record, and calls it, so that a family needs no header.
#define DT_FAMILY(make)       \
  [] {                        \
    extern FamilySpec make(); \
    return make();            \
  }()

namespace dt::examples {

const std::vector<FamilySpec>& families() {
  static const std::vector<FamilySpec> table = {
      DT_FAMILY(flux_spec),
      DT_FAMILY(sdxl_spec),
      DT_FAMILY(sd2_spec),
      DT_FAMILY(sd1_spec),
  };
  return table;
}

std::string family_titles() {
  std::string titles;
  for (const FamilySpec& family : families()) {
    titles += (titles.empty() ? "" : &family == &families().back() ? " or " : ", ") + family.title;
  }
  return titles;
}

const PartSpec* FamilySpec::find(const std::string& part) const {
  const auto found = std::ranges::find(parts, part, &PartSpec::name);
  return found != parts.end() ? &*found : part == controlnet.name ? &controlnet : nullptr;
}

const FamilySpec* family_by_parts(const std::function<bool(const std::string& part)>& has) {
  const auto found = std::ranges::find_if(
      families(), [&](const FamilySpec& family) { return std::ranges::any_of(family.telltale_parts, has); });
  return found == families().end() ? nullptr : &*found;
}

const FamilySpec& choose_family(const std::vector<const FamilySpec*>& candidates, nlohmann::json& denoiser_config) {
  return **std::find_if(candidates.begin(), candidates.end() - 1,
                        [&](const FamilySpec* family) { return family->recognises(denoiser_config); });
}

} // namespace dt::examples
