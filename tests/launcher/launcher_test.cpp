// What needs no process of its own. test_launch.py starts real ones.

#include <dt/errors.h>

#include <gmock/gmock.h>

#include <cstdlib>

#include "launcher/command_line.h"
#include "launcher/cores.h"
#include "tests/launcher/probe.h"

namespace dt::launcher {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;
using testing::ThrowsMessage;
using Words = std::vector<std::string>;

class CommandLineTest : public testing::Test {
 protected:
  // Keeps the user's own accelerate config out.
  CommandLineTest() { ::setenv("HF_HOME", "/dev/null", 1); }

  CommandLine parse(const Words& words) { return parse_command_line(words, programs_, Job()); }

  std::vector<dt::Program> programs_ = probe_programs();
};

TEST_F(CommandLineTest, TakesRuntimeFlagsOnEitherSideInEitherForm) {
  const CommandLine line = parse({"--zero_stage", "2", "--device_memory=8G", "probe", "--num_processes=3",
                                  "--mixed_precision", "bf16", "--device_memory", "8GiB"});
  EXPECT_EQ(line.built_in, programs_.data());
  EXPECT_EQ(line.num_processes, 3);
  EXPECT_THAT(line.settings,
              ElementsAre(Pair("device_memory", "8G"), Pair("mixed_precision", "bf16"), Pair("zero_stage", "2")));
  EXPECT_EQ(line.flags["learning_rate"].as<double>(), 0.5);
}

TEST_F(CommandLineTest, ValuesStayAsTyped) {
  const CommandLine line = parse(
      {"probe", "--output_dir=", "--prompts", "a=b", "", "--a dash of salt", "probe", "--learning_rate", "-1e-5"});
  EXPECT_EQ(line.flags["output_dir"].as<std::string>(), "");
  EXPECT_THAT(line.flags["prompts"].as<Words>(), ElementsAre("a=b", "", "--a dash of salt", "probe"));
  EXPECT_EQ(line.flags["learning_rate"].as<double>(), -1e-5);
}

TEST_F(CommandLineTest, TheLastOfARepeatedFlagCounts) {
  const CommandLine line =
      parse({"probe", "--learning_rate=1", "--zero_stage=1", "--learning_rate=2", "--zero_stage=2"});
  EXPECT_EQ(line.flags["learning_rate"].as<double>(), 2);
  EXPECT_EQ(line.settings.at("zero_stage"), "2");
}

TEST_F(CommandLineTest, SaysWhatItDoesInPlaceOfWhatWasTyped) {
  const CommandLine line = parse({"--use_deepspeed", "examples/train_probe_flux.py"});
  EXPECT_EQ(line.built_in, programs_.data());
  EXPECT_THAT(line.notes, ElementsAre(HasSubstr("the built-in probe runs"), HasSubstr("not needed: --use_deepspeed")));
}

TEST_F(CommandLineTest, HelpNeedsNoOtherFlagToBeRight) {
  EXPECT_TRUE(parse({"-h"}).help);
  EXPECT_TRUE(parse({"probe", "--nonsense", "--help"}).help);
  EXPECT_EQ(parse({"--help", "probe"}).built_in, programs_.data());
}

TEST_F(CommandLineTest, ARefusalNamesCauseAndRemedy) {
  const std::vector<std::pair<Words, std::string>> cases{
      {{}, "dt_launch runs probe"},
      {{"porbe"}, "Did you mean probe?"},
      {{"./nothing"}, "neither a file nor a built-in"},
      {{"--zero-stag=1", "probe"}, "Did you mean --zero_stage?"},
      {{"--multigpu", "probe"}, "Did you mean --multi_gpu?"},
      {{"probe", "--multi_gpu"}, "put it before"},
      {{"train_dreambooth"}, "no built-in program for it"},
      {{"examples/train_dreambooth_lora_sdxl.py"}, "runs only train_probe_flux.py (as probe)"},
      {{"train_controlnet.py"}, "no built-in program for it"},
      {{"-zero_stage", "1", "probe"}, "Did you mean --zero_stage?"},
      {{"probe", "--learning", "1"}, "Did you mean --learning_rate?"},
      {{"probe", "--mixed_percision", "no"}, "Did you mean --mixed_precision?"},
      {{"probe", "--xyzzy"}, "--help lists"},
      {{"probe", "--"}, "no flag --."},
      {{"--learning_rate=1", "probe"}, "put it after"},
      {{"probe", "--learning_rate", "fast"}, "('fast') for option '--learning_rate'"},
      {{"probe", "--output_dir", "--refuse"}, "--output_dir needs a value"},
      {{"probe", "--output_dir", "my", "folder"}, "\"folder\" belongs to no flag"},
      {{"probe", "--refuse=no"}, "takes no value"},
      {{"--zero_stage=1", "probe", "--zero_stage=2"}, "is 1 before the program's name and 2 after it"},
      {{"--zero_stage=7", "probe"}, "0, 1, 2, 3 or auto"},
      {{"--num_processes=0", "probe"}, "from 1 up"},
      {{"--dry_run", "/bin/sh"}, "cannot be rehearsed"},
      {{"--config_file", "a.yaml", "probe"}, "a.yaml does not exist"},
      {{"--deepspeed_config_file=a.json", "probe"}, "a.json does not exist"},
  };
  for (const auto& refusal : cases) {
    EXPECT_THAT([&] { parse(refusal.first); }, ThrowsMessage<InputError>(HasSubstr(refusal.second)));
  }
}

TEST(Cores, RanksGetWholeNeighbouringCoresAndEqualThreads) {
  const std::vector<Cpus> cores{{0, 5}, {1, 6}, {2, 7}, {3, 8}, {4, 9}};
  EXPECT_EQ(share_of(cores, 0, 2).cpus, (Cpus{0, 5, 1, 6}));
  EXPECT_EQ(share_of(cores, 1, 2).cpus, (Cpus{2, 7, 3, 8, 4, 9}));
  EXPECT_EQ(share_of(cores, 1, 2).threads, 2);
  EXPECT_EQ(share_of(cores, 4, 5).cpus, (Cpus{4, 9}));
  EXPECT_EQ(share_of(cores, 0, 1).threads, 5);
}

TEST(Cores, MoreRanksThanCoresShareThemAll) {
  const Share share = share_of({{0}, {1}}, 2, 3);
  EXPECT_EQ(share.cpus, (Cpus{0, 1}));
  EXPECT_EQ(share.threads, 1);
}

} // namespace
} // namespace dt::launcher
