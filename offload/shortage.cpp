#include "offload/shortage.h"

#include <mutex>
#include <shared_mutex>
#include <utility>
#include <vector>

namespace dt::offload {
namespace {

struct Reliefs {
  std::shared_mutex mutex;
  std::vector<const Relief::GiveWay*> oldest_first;
};

Reliefs& reliefs() {
  static auto* const only = new Reliefs; // An engine may outlive static destructors.
  return *only;
}

thread_local bool is_without_relief = false;

} // namespace

Relief::Relief(GiveWay give_way) : give_way_(std::move(give_way)) {
  const std::scoped_lock lock(reliefs().mutex);
  reliefs().oldest_first.push_back(&give_way_);
}

Relief::~Relief() {
  const std::scoped_lock lock(reliefs().mutex);
  std::erase(reliefs().oldest_first, &give_way_);
}

bool relieve(std::int64_t bytes) {
  if (is_without_relief) {
    return false;
  }
  const WithoutRelief not_again;
  const std::shared_lock lock(reliefs().mutex);
  const auto& all = reliefs().oldest_first;
  Answer answer = Answer::NothingLeft;
  for (auto next = all.rbegin(); next != all.rend() && answer == Answer::NothingLeft; ++next) {
    answer = (**next)(bytes);
  }
  return answer == Answer::Freed;
}

WithoutRelief::WithoutRelief() : before_(std::exchange(is_without_relief, true)) {}

WithoutRelief::~WithoutRelief() {
  is_without_relief = before_;
}

} // namespace dt::offload
