#include "base/thread_pool.h"

#include <gmock/gmock.h>

#include <stdexcept>

namespace dt {
namespace {

TEST(ThreadPool, CallsEachIndexOnceOnAnyNumberOfThreads) {
  for (const int threads : {0, 1, 4}) {
    ThreadPool pool(threads);
    for (int count = 0; count < 100; ++count) {
      std::vector<int> calls(count);
      pool.for_each(count, [&](std::int64_t index) { ++calls[index]; });
      ASSERT_THAT(calls, testing::Each(1));
    }
  }
}

TEST(ThreadPool, ForEachDoesNotWaitForABusyThread) {
  std::promise<void> release;
  ThreadPool pool(1);
  pool.submit([&] { release.get_future().wait(); });
  std::int64_t sum = 0;
  pool.for_each(4, [&](std::int64_t index) { sum += index; });
  EXPECT_EQ(sum, 6);
  release.set_value();
}

TEST(ThreadPool, AFutureGivesTheResultOrTheExceptionFromAThreadThatWasSetUp) {
  static thread_local int mark = 0;
  ThreadPool pool(1, [](int index) { mark = index + 42; });
  EXPECT_THROW(pool.submit([] { throw std::range_error("the job failed"); }).get(), std::range_error);
  EXPECT_EQ(pool.submit([] { return mark; }).get(), 42);
}

} // namespace
} // namespace dt
