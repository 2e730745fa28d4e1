#pragma once

#include <cstdint>
#include <functional>

// Note [Memory gives way]
// Before an allocation on the device fails, whoever holds memory that it can do without is asked for it, and the
// allocation is tried again. The question comes from inside the allocator, on the thread that allocates.
namespace dt::offload {

enum class Answer : std::uint8_t {
  Freed,
  NothingLeft,
  /// The allocation is to fail, since its caller can free more than anyone can from inside it.
  LetItFail,
};

/// While it lives, `give_way` is asked for memory, before any Relief that is older.
class Relief {
 public:
  using GiveWay = std::function<Answer(std::int64_t bytes)>;

  explicit Relief(GiveWay give_way);
  ~Relief();
  Relief(const Relief&) = delete;
  Relief& operator=(const Relief&) = delete;

 private:
  GiveWay give_way_;
};

/// Returns whether some memory has been freed for an allocation of that size. With 0, only caches give way.
[[nodiscard]] bool relieve(std::int64_t bytes);

/// While it lives, nothing gives way to this thread's allocations.
class WithoutRelief {
 public:
  WithoutRelief();
  ~WithoutRelief();
  WithoutRelief(const WithoutRelief&) = delete;
  WithoutRelief& operator=(const WithoutRelief&) = delete;

 private:
  bool before_;
};

} // namespace dt::offload
