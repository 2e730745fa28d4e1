// What only C++ can see of dt::Weights. test_safetensors.py checks the format.

#include <dt/errors.h>
#include <dt/weights.h>

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

#include "base/files.h"
#include "base/safetensors.h"

namespace dt {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class WeightsTest : public testing::Test {
 protected:
  WeightsTest() {
    weights_.set("z", StoredTensor::of(values_));
    weights_.set("a", StoredTensor::of(values_.t()));
  }
  void TearDown() override { fs::remove_all(folder_); }

  /// Of this test's files, in the whole process.
  [[nodiscard]] std::int64_t mapped_bytes() const {
    std::ifstream maps("/proc/self/maps");
    std::int64_t total = 0;
    for (std::string line; std::getline(maps, line);) {
      if (line.find(folder_.filename()) != std::string::npos) {
        total += std::stoll(line.substr(line.find('-') + 1), nullptr, 16) - std::stoll(line, nullptr, 16);
      }
    }
    return total;
  }

  fs::path folder_ = fs::temp_directory_path() / ("dt-weights-" + std::to_string(getpid()));
  fs::path path_ = folder_ / "model.safetensors";
  at::Tensor values_ = at::arange(100'000, at::kFloat).view({100, 1000});
  Weights weights_;
};

TEST_F(WeightsTest, KeepsOrderAndValues) {
  weights_.set("z", StoredTensor::of(values_.neg()));
  weights_.save(path_);
  const Weights opened = Weights::open(path_);
  EXPECT_THAT(opened.names(), ElementsAre("z", "a"));
  EXPECT_TRUE(opened.at("z").read().equal(values_.neg()));
  EXPECT_TRUE(opened.at("a").read().equal(values_.t()));
  EXPECT_THAT([&] { return opened.at("b"); }, ThrowsMessage<InputError>(HasSubstr("\"b\" in " + path_.string())));
}

TEST_F(WeightsTest, MapsOneTensorForAsLongAsItLives) {
  weights_.save(path_);
  const Weights opened = Weights::open(path_);
  EXPECT_EQ(mapped_bytes(), 0);
  at::Tensor tensor = opened.at("a").read();
  EXPECT_GE(mapped_bytes(), tensor.nbytes());
  EXPECT_LT(mapped_bytes(), 2 * tensor.nbytes());
  tensor.reset();
  EXPECT_EQ(mapped_bytes(), 0);
}

TEST_F(WeightsTest, CopiesATensorThatTheFileMisaligns) {
  const std::string header = R"({"x":{"dtype":"I32","shape":[],"data_offsets":[0,4]}})";
  fs::create_directories(folder_);
  std::ofstream(path_) << static_cast<char>(header.size()) << std::string(7, '\0') << header << "\1\1\1\1";
  const at::Tensor tensor = Weights::open(path_).at("x").read();
  EXPECT_EQ(std::bit_cast<std::uintptr_t>(tensor.data_ptr()) % 4, 0);
  EXPECT_EQ(tensor.item<int>(), 0x01010101);
}

TEST_F(WeightsTest, RowsAndShapesStayRangesOfTheFile) {
  const fs::path file = folder_ / "ranges.safetensors";
  const at::Tensor values = at::arange(24, at::kFloat).view({4, 6});
  Weights weights;
  weights.set("x", StoredTensor::of(values));
  weights.save(file, {.metadata = {{"by", "test"}}});
  const Weights opened = Weights::open(file);
  EXPECT_EQ(opened.metadata().at("by"), "test");

  for (const StoredTensor& whole : {opened.at("x"), weights.at("x")}) {
    EXPECT_TRUE(
        whole.rows(1, 2).reshaped({3, 4}).rows(1, 2).read().equal(values.view({-1}).slice(0, 10, 18).view({2, 4})));
    EXPECT_THROW((void)whole.rows(3, 2), c10::Error);
    EXPECT_THROW((void)whole.reshaped({5, 5}), c10::Error);
  }
  StoredTensor part = opened.at("x").rows(1, 2).reshaped({12});
  ASSERT_NE(file_range_of(part), nullptr);
  EXPECT_EQ(file_range_of(part)->offset, file_range_of(opened.at("x"))->offset + 24);
  EXPECT_EQ(file_range_of(part)->bytes(), 48);
  part.read = [read = part.read] { return read().neg(); };
  EXPECT_EQ(file_range_of(part), nullptr);
}

TEST_F(WeightsTest, SavesOverTheFileThatItReads) {
  weights_.save(path_);
  const Weights opened = Weights::open(path_);
  opened.save(path_, {.max_shard_size = 1});
  EXPECT_TRUE(opened.at("z").read().equal(values_));
  EXPECT_TRUE(Weights::open(path_).at("z").read().equal(values_));
}

TEST_F(WeightsTest, AFailedSaveLeavesTheEarlierOne) {
  weights_.save(path_, {.max_shard_size = 1});
  weights_.set("z", StoredTensor::of(values_.neg()));
  weights_.set("a", {.shape = {1}, .read = [this] { return values_; }});
  EXPECT_THROW(weights_.save(path_, {.max_shard_size = 1}), c10::Error);
  EXPECT_TRUE(Weights::open(path_).at("z").read().equal(values_));
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_), {}), 3);
}

TEST_F(WeightsTest, NamesAFileThatShrankAfterItWasOpened) {
  weights_.save(path_);
  const Weights opened = Weights::open(path_);
  fs::resize_file(path_, 1000);
  EXPECT_THAT(opened.at("a").read, ThrowsMessage<InputError>(HasSubstr("truncated")));
}

TEST_F(WeightsTest, RefusesEveryReadOfAFileThatWasWrittenInPlace) {
  weights_.save(path_);
  // The clock of a file system may be too coarse to tell two writes in one test apart.
  fs::last_write_time(path_, fs::last_write_time(path_) - std::chrono::hours(1));
  const InputFile file(path_);
  const Weights opened = Weights::open(path_);
  std::fstream(path_).seekp(-1, std::ios::end) << 'x';

  const auto refused = ThrowsMessage<InputError>(HasSubstr(path_.string() + " was changed"));
  EXPECT_THAT([&] { return file.head(1); }, refused);
  EXPECT_THAT([&] { file.check_unchanged(); }, refused);
  EXPECT_THAT(opened.at("z").read, refused);
}

TEST_F(WeightsTest, KeepsReadingAFileWhoseNameWasMovedReusedOrRemoved) {
  weights_.save(path_);
  const Weights opened = Weights::open(path_);
  fs::rename(path_, folder_ / "moved");
  EXPECT_TRUE(opened.at("z").read().equal(values_));
  write_file(folder_ / "moved", "another file");
  EXPECT_TRUE(opened.at("z").read().equal(values_));
  fs::remove_all(folder_);
  EXPECT_TRUE(opened.at("z").read().equal(values_));
}

} // namespace
} // namespace dt
