#include "base/process.h"

#include <gmock/gmock.h>
#include <sys/socket.h>

#include <cstdlib>
#include <system_error>

namespace dt {
namespace {

TEST(Process, GivesItsOutputAndAShellsStatus) {
  EXPECT_THAT(run_and_capture({.command = {"sh", "-c", "echo no >&2; exit 3"}}, STDERR_FILENO),
              testing::Pair(3, "no\n"));
  EXPECT_EQ(Process({.command = {"sh", "-c", "kill -KILL $$"}}).wait(), Process::kSignalled + SIGKILL);
  EXPECT_EQ(Process([] { std::_Exit(7); }).wait(), 7);
  EXPECT_THROW(Process({.command = {"/no/such/program"}}), std::system_error);
}

TEST(Process, InheritsTheEnvironmentButForWhatIsDroppedOrReplaced) {
  for (const char* name : {"CHILD_KEPT", "CHILD_REPLACED", "CHILD_DROPPED_TOO"}) {
    setenv(name, "old", 1);
  }
  const Process::Options options{.command = {"sh", "-c", "echo $CHILD_KEPT,$CHILD_REPLACED,$CHILD_DROPPED_TOO"},
                                 .variables = {{"CHILD_REPLACED", "new"}},
                                 .dropped_variables = {"CHILD_DROPPED"}};
  EXPECT_EQ(run_and_capture(options, STDOUT_FILENO).second, "old,new,\n");
}

TEST(Process, ADetachedOneEndsWithItsOwnerAndTakesItsChildrenAlong) {
  auto [ours, theirs] = socket_pair(SOCK_STREAM);
  char letter = 0;
  {
    const Process process({.command = {"sh", "-c", "(sleep 20; echo survived) & echo; wait"},
                           .descriptors = {{STDOUT_FILENO, theirs.number()}},
                           .detached = true});
    theirs = Descriptor();
    ASSERT_EQ(read(ours.number(), &letter, 1), 1);
  }
  EXPECT_EQ(read_to_end(ours), "");
}

} // namespace
} // namespace dt
