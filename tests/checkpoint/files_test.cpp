#include <gmock/gmock.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iterator>

#include "runtime/checkpoint/manifest.h"
#include "tests/checkpoint/run.h"

namespace dt::testing {
namespace {

namespace fs = std::filesystem;
using runtime::checkpoint::kManifestName;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

std::string content_of(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  return {std::istreambuf_iterator<char>(stream), {}};
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    names.push_back(entry.filename());
  }
  std::ranges::sort(names);
  return names;
}

/// Collective.
template <typename Action>
void on_rank_0(const Action& action) {
  meet();
  if (rank() == 0) {
    action();
  }
  meet();
}

void replace(const fs::path& file, const std::string& content) {
  on_rank_0([&] { std::ofstream(file, std::ios::binary) << content; });
}

TEST(Files, DamageAnywhereIsCaughtOnOpening) {
  const Scratch scratch;
  TrainingRun run({});
  run.train(0, 1);
  const fs::path folder = scratch / "saved";
  save_checkpoint(run.engine, folder, {.shared = {{"note", "text"}}}).wait();
  const auto open = [&] { static_cast<void>(Checkpoint::open(run.engine, folder)); };
  for (const std::string& name : names_in(folder)) {
    const std::string sound = content_of(folder / name);
    std::vector<std::string> damaged{"", sound.substr(0, sound.size() - 1), sound + '\0'};
    for (std::size_t offset = 0; offset < sound.size(); offset += 4096) {
      const std::size_t length = std::min<std::size_t>(4096, sound.size() - offset);
      damaged.push_back(std::string(sound).replace(offset, length, length, '\0'));
      damaged.emplace_back(sound)[offset + length - 1] ^= 1;
    }
    std::erase(damaged, sound); // The generator's state is partly zeros.
    for (const std::string& content : damaged) {
      replace(folder / name, content);
      EXPECT_THAT(open, ThrowsMessage<DamagedCheckpoint>(HasSubstr(name)));
    }
    on_rank_0([&] { fs::remove(folder / name); });
    EXPECT_THAT(open, ThrowsMessage<DamagedCheckpoint>(HasSubstr(name)));
    replace(folder / name, sound);
  }
  open();
}

TEST(Files, AFailedWriteKeepsTheLastCheckpointAndLeavesNothing) {
  const Scratch scratch;
  TrainingRun run({});
  save_checkpoint(run.engine, scratch / "old", {.shared = {{"which", "old"}}}).wait();
  const auto old_files = names_in(scratch / "old");

  // To the writer, a limit on a file's size is a disk that fills up halfway.
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{rank() == ranks() - 1 ? 9000 : usual.rlim_cur, usual.rlim_max};
  for (const char* name : {"new", "old"}) {
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &tight);
    PendingCheckpoint pending = save_checkpoint(run.engine, scratch / name, {.replaces = {scratch / "old"}});
    run.train(0, 2); // No update may wait for ever for a write that has failed.
    std::string failure;
    try {
      pending.wait();
    } catch (const std::runtime_error& error) {
      failure = error.what();
    }
    setrlimit(RLIMIT_FSIZE, &usual);
    std::signal(SIGXFSZ, handler);
    EXPECT_THAT(failure, HasSubstr("File too large"));
    EXPECT_THAT(names_in(scratch / ""), ElementsAre("old"));
    EXPECT_EQ(names_in(scratch / "old"), old_files);
    EXPECT_EQ(Checkpoint::open(run.engine, scratch / "old").shared().at("which"), "old");
  }
  EXPECT_THAT([&] { save_checkpoint(run.engine, scratch / "old" / kManifestName / "below").wait(); },
              ThrowsMessage<std::runtime_error>(HasSubstr("was not saved")));
}

TEST(Files, OnlyCheckpointsAreReplacedOrRemoved) {
  const Scratch scratch;
  TrainingRun run({});
  on_rank_0([&] {
    for (const char* folder : {"same", "foreign", ".last.partial-0123"}) {
      fs::create_directory(scratch / folder);
      std::ofstream(scratch / folder / "notes.txt") << "mine";
    }
  });
  const std::string bytes("\0\xff\n", 3);
  PendingCheckpoint pending = save_checkpoint(run.engine, scratch / "same", {.shared = {{"first", ""}}});
  pending = save_checkpoint(run.engine, scratch / "same/",
                            {.shared = {{"a/b@0", bytes}, {"empty", ""}},
                             .own = {{"rank", std::to_string(rank())}},
                             .replaces = {scratch / "same"}});
  pending.wait();
  EXPECT_TRUE(pending.ready());
  EXPECT_EQ(names_in(scratch / "same").size(), ranks() + 2U);
  EXPECT_EQ(content_of(scratch / "same" / "notes.txt"), "mine");
  const Checkpoint checkpoint = Checkpoint::open(run.engine, scratch / "same");
  EXPECT_EQ(checkpoint.shared(), (NamedBytes{{"a/b@0", bytes}, {"empty", ""}}));
  EXPECT_EQ(checkpoint.own(ranks() - 1).at("rank"), std::to_string(ranks() - 1));
  EXPECT_THAT(checkpoint.own(ranks()), IsEmpty());

  save_checkpoint(run.engine, scratch / "last", {.replaces = {scratch / "same", scratch / "foreign"}}).wait();
  EXPECT_THAT(names_in(scratch / ""), ElementsAre("foreign", "last"));
}

TEST(Files, ACheckpointOutlivesItsEngine) {
  const Scratch scratch;
  auto run = std::make_unique<TrainingRun>(RunOptions{.width = 200});
  const at::Tensor weight = run->values().at("0/1/weight");
  PendingCheckpoint pending = save_checkpoint(run->engine, scratch / "saved");
  run.reset();
  pending.wait();
  EXPECT_TRUE(Checkpoint::open(scratch / "saved").weights(0, 1).at("weight").read().equal(weight));
}

// Each rank has a folder that no other sees, and at stage 0 each needs all of the shards.
TEST(Files, RanksWithoutASharedFileSystemServeEachOther) {
  if (ranks() == 1) {
    GTEST_SKIP() << "it takes two ranks";
  }
  const Scratch scratch;
  const auto disk = [&](int number) { return scratch / ("machine-" + std::to_string(number % ranks())); };
  const RunOptions options{.config = placements(accelerator()).front(), .noisy = true, .width = 100};
  std::map<std::string, at::Tensor> expected;
  {
    TrainingRun run(options);
    save_checkpoint(run.engine, disk(rank()) / "old").wait();
    run.train(0, 2);
    save_checkpoint(run.engine, disk(rank()) / "new", {.replaces = {disk(rank()) / "old"}}).wait();
    run.train(2, 4);
    expected = run.values();
  }
  EXPECT_THAT(names_in(disk(rank())), ElementsAre("new"));
  const std::string shard = names_in(disk(0) / "new").back();
  const auto state_bytes = static_cast<std::uintmax_t>(3 * options.width * options.width * 12);
  EXPECT_LT(fs::file_size(disk(0) / "new" / shard), state_bytes * 3 / 4) << "replicated state is written once";

  // The ranks come back on each other's machines, one of which also has a bad copy of a shard.
  replace(disk(1) / "new" / shard, content_of(disk(0) / "new" / shard).replace(50'000, 4096, 4096, '\0'));
  TrainingRun run(options);
  Checkpoint::open(run.engine, disk(rank() + 1) / "new").restore(run.engine);
  run.train(2, 4);
  EXPECT_THAT(differences(run.values(), expected), IsEmpty());
}

TEST(Manifest, RefusesWhatNoSaveWrites) {
  using runtime::checkpoint::parse_manifest;
  const std::string sound = content_of(fs::path(DT_FORMAT_1) / "fp32" / kManifestName);
  EXPECT_EQ(parse_manifest(sound).shards.size(), 2U);
  const auto changed = [&](const std::string& from, const std::string& to) {
    return std::string(sound).replace(sound.find(from), from.size(), to);
  };
  for (const std::string& text :
       {std::string(), std::string(100'000, '['), changed("dt_state-", "dt_state-/../"), changed("[23,23]", "[23,24]"),
        changed("[23,23]", "[-23,23]"), changed("[23,23]", "[4294967296,4294967296]"), changed("[[0,0,", "[[2,0,"),
        changed("\"bytes\":", "\"bytes\":1"), changed("\"steps\"", "\"stops\"")}) {
    EXPECT_THROW(static_cast<void>(parse_manifest(text)), DamagedCheckpoint) << text.substr(0, 200);
  }
  // A later format is no damage: passing over it would lose the steps that it holds.
  try {
    static_cast<void>(parse_manifest(changed("\"format\":1", "\"format\":3")));
    ADD_FAILURE() << "a later format was accepted";
  } catch (const InputError& error) {
    EXPECT_EQ(dynamic_cast<const DamagedCheckpoint*>(&error), nullptr);
    EXPECT_THAT(error.what(), HasSubstr("Update dt"));
  }
}

} // namespace
} // namespace dt::testing
