#include <dt/config.h>
#include <dt/errors.h>

#include <gmock/gmock.h>

#include <cstdlib>

namespace dt {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Config with(std::string_view name, std::string_view value) {
  Config config;
  config.set(name, value);
  return config;
}

void expect_refused(std::string_view name, std::string_view value, const std::string& message) {
  EXPECT_THAT([&] { with(name, value); }, ThrowsMessage<InputError>(HasSubstr(message))) << value;
}

TEST(Config, SetsEachField) {
  EXPECT_EQ(with("zero_stage", "0").zero_stage, 0);
  EXPECT_EQ(with("zero_stage", "3").zero_stage, 3);
  EXPECT_EQ(with("zero_stage", "auto").zero_stage, std::nullopt);
  EXPECT_EQ(with("offload_optimizer_device", "cpu").offload_optimizer_device, Offload::Cpu);
  EXPECT_EQ(with("offload_param_device", "none").offload_param_device, Offload::None);
  EXPECT_EQ(with("mixed_precision", "fp16").mixed_precision, Precision::Fp16);
  EXPECT_EQ(with("mixed_precision", "BF16\r").mixed_precision, Precision::Bf16);
  EXPECT_EQ(with("gradient_accumulation_steps", "12").gradient_accumulation_steps, 12);
  EXPECT_EQ(with("device", "sim").device, DeviceKind::Sim);
  EXPECT_EQ(with("host_memory", "1T").host_memory, std::int64_t{1} << 40);
  EXPECT_EQ(with("bucket_size", "4KiB").bucket_size, 4096);
}

TEST(Config, ReadsSizes) {
  for (const char* text : {"8GiB", "8G", "8g", "8 GiB", "8Gi", "8192MiB", "8589934592"}) {
    EXPECT_EQ(with("device_memory", text).device_memory, std::int64_t{8} << 30) << text;
  }
  EXPECT_EQ(with("device_memory", "1.5MiB").device_memory, 3 << 19);
  EXPECT_EQ(with("device_memory", "8GB").device_memory, 8'000'000'000);
  for (const char* text : {"", "8", "G", "0G", "-1G", "8X", "8GiBs", "1,5G", "nanG", "infG", "99999999999T"}) {
    expect_refused("device_memory", text, "such as 8GiB");
  }
}

TEST(Config, ARefusalSaysWhatToPass) {
  expect_refused("zero_stage", "4", "0, 1, 2, 3 or auto");
  expect_refused("mixed_precision", "fp8", "no, fp16 or bf16");
  expect_refused("offload_activation_device", "nvme", "none, cpu or auto");
  expect_refused("zero_stgae", "1", "Did you mean zero_stage?");
  for (const char* text : {"0", "-2", "1.5", "4x", "99999999999"}) {
    expect_refused("gradient_accumulation_steps", text, "a whole number");
  }
}

TEST(Config, ValidatesFieldsThatWereSetDirectly) {
  EXPECT_NO_THROW(Config().validate());
  for (const Config& config : {Config{.zero_stage = 4}, Config{.gradient_accumulation_steps = 0},
                               Config{.device_memory = 0}, Config{.host_memory = -1}, Config{.bucket_size = 0}}) {
    EXPECT_THROW(config.validate(), InputError);
  }
}

TEST(Config, ReadsTheEnvironmentAndNamesABadVariable) {
  setenv("DT_ZERO_STAGE", "2", 1);
  EXPECT_EQ(Config::from_environment().zero_stage, 2);
  setenv("DT_ZERO_STAGE", "two", 1);
  EXPECT_THAT(Config::from_environment, ThrowsMessage<InputError>(HasSubstr("DT_ZERO_STAGE")));
  unsetenv("DT_ZERO_STAGE");
  EXPECT_EQ(Config::from_environment().zero_stage, std::nullopt);
}

} // namespace
} // namespace dt
