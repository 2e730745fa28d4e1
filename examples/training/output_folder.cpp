#include "examples/training/output_folder.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <set>
#include <string>
#include <system_error>
#include <thread>
#include <utility>

#include "base/files.h"
#include "dt/errors.h"
#include "examples/services/upload.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr const char* kLockName = ".lock";
constexpr const char* kPlanName = "plan.json";
constexpr const char* kNewPlanName = "new_plan.json";
constexpr const char* kStagingName = ".result.partial";
constexpr std::string_view kCheckpointPrefix = "checkpoint-";
constexpr std::string_view kSupersededPrefix = "superseded-";
/// A run that was just killed holds its lock until the kernel has freed its memory.
constexpr auto kLockPatience = 3s;

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator first(folder, error);
  if (error && is_folder(folder)) { // Taking it for empty would start the run again.
    throw InputError(fmt::format("cannot list {}: {}. Choose another --output_dir.", folder.string(), error.message()));
  }
  return {first, fs::directory_iterator()};
}

std::set<std::int64_t> numbers_after(std::string_view prefix, const fs::path& folder) {
  std::set<std::int64_t> numbers;
  for (const fs::path& entry : entries_of(folder)) {
    const std::string name = entry.filename();
    std::uint32_t number = 0;
    if (name.starts_with(prefix)) {
      std::from_chars(name.data() + prefix.size(), name.data() + name.size(), number);
      if (name == fmt::format("{}{}", prefix, number)) {
        numbers.insert(number);
      }
    }
  }
  return numbers;
}

std::int64_t last_superseded(const fs::path& folder) {
  const std::set<std::int64_t> taken = numbers_after(kSupersededPrefix, folder);
  return taken.empty() ? 0 : *taken.rbegin();
}

fs::path superseded_after(std::int64_t last, const fs::path& folder) {
  return folder / fmt::format("{}{}", kSupersededPrefix, last + 1);
}

/// Some mounted buckets rename no folders, and a run there would fail only at its first checkpoint or its result.
void try_renames(const fs::path& folder) {
  const fs::path trial = partial_name(folder / kLockName);
  const auto discard = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove_all(trial, ignored);
  });
  try {
    write_file(trial / "old/file", "");
    fs::rename(trial / "old", trial / "new");
  } catch (const std::system_error& error) {
    throw InputError(
        fmt::format("cannot write and rename files and folders in {}, as checkpoints and results need: {}. Choose an "
                    "--output_dir on another disk, and copy the result from there.",
                    folder.string(), error.code().message()));
  }
}

std::int64_t largest(Engine& engine, std::int64_t own) {
  return static_cast<std::int64_t>(engine.all_reduce({static_cast<double>(own)}, Reduction::Max)[0]);
}

/// A run that ends removes its lock file, and another may have opened that file just before.
bool still_has_name(int descriptor, const fs::path& file) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(descriptor, &opened) == 0 && ::stat(file.c_str(), &named) == 0 && opened.st_ino == named.st_ino;
}

std::string describe_this_process() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return fmt::format("process {} on {}", ::getpid(), host.data());
}

} // namespace

OutputFolder::OutputFolder(Engine& engine, fs::path path, Console& console)
    : engine_(engine), path_(std::move(path)), console_(console) {}

OutputFolder::~OutputFolder() {
  if (lock_ >= 0) {
    ::unlink((path_ / kLockName).c_str());
    ::close(lock_);
  }
}

fs::path OutputFolder::checkpoint(std::int64_t step) const {
  return path_ / fmt::format("{}{}", kCheckpointPrefix, step);
}

void OutputFolder::claim() {
  if (std::exchange(claimed_, true)) {
    return;
  }
  if (engine_.rank() == 0) {
    make_writable_folder(path_, "--output_dir");
    lock();
    try_renames(path_);
  }
  engine_.barrier();
}

// The kernel releases an flock when its process ends, however that happens, so a file that is left means nothing.
void OutputFolder::lock() {
  const fs::path file = path_ / kLockName;
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (true) {
    const int descriptor = ::open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    const int code = descriptor >= 0 && ::flock(descriptor, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    if (code == 0 && still_has_name(descriptor, file)) {
      lock_ = descriptor;
      const std::string holder = describe_this_process();
      // Only another run's message needs it, so a full disk does not matter here.
      [[maybe_unused]] const bool noted =
          ::ftruncate(lock_, 0) == 0 && ::write(lock_, holder.data(), holder.size()) > 0;
      return;
    }
    std::array<char, 300> holder{};
    if (descriptor >= 0) {
      [[maybe_unused]] const auto length = ::read(descriptor, holder.data(), holder.size() - 1);
      ::close(descriptor);
    }
    if (code != 0 && code != EWOULDBLOCK) {
      console_.say(fmt::format("note: {} cannot be locked ({}), so nothing keeps a second run out of it.",
                               path_.string(), std::generic_category().message(code)));
      return;
    }
    if (std::chrono::steady_clock::now() > deadline) {
      throw InputError(fmt::format("another run{} is using {}. Wait for it to end, or choose another --output_dir.",
                                   holder[0] != '\0' ? fmt::format(", {},", holder.data()) : "", path_.string()));
    }
    std::this_thread::sleep_for(50ms);
  }
}

std::vector<std::int64_t> OutputFolder::checkpoint_steps() const {
  std::set<std::int64_t> own = numbers_after(kCheckpointPrefix, path_);
  std::vector<std::int64_t> steps;
  for (std::int64_t step = 0; (step = largest(engine_, own.empty() ? -1 : *own.rbegin())) >= 0; own.erase(step)) {
    steps.push_back(step);
  }
  return {steps.rbegin(), steps.rend()};
}

fs::path OutputFolder::set_aside(const std::vector<std::int64_t>& steps, std::int64_t last_kept) {
  fs::path target = superseded_[path_] = superseded_after(largest(engine_, last_superseded(path_)), path_);
  if (engine_.rank() == 0) {
    fs::create_directories(target);
    for (const fs::path& file : {metrics(), path_ / kPlanName}) {
      if (is_file(file)) {
        fs::copy_file(file, target / file.filename());
      }
    }
    if (is_file(path_ / kLossPlot)) {
      fs::create_directories((target / kLossPlot).parent_path());
      fs::rename(path_ / kLossPlot, target / kLossPlot);
    }
    for (const std::int64_t step : numbers_after("step-", path_ / "validation")) {
      if (step > last_kept) {
        const fs::path images = fmt::format("validation/step-{}", step);
        fs::create_directories(target / images.parent_path());
        fs::rename(path_ / images, target / images);
      }
    }
  }
  // The oldest go first, so that a run that is killed here still finds the newest. Every rank tries, since each
  // machine may have a folder of its own; where they share one, the first succeeds.
  for (const std::int64_t step : steps) {
    std::error_code error;
    if (fs::exists(fs::symlink_status(checkpoint(step)))) {
      fs::create_directories(target);
      fs::rename(checkpoint(step), target / checkpoint(step).filename(), error);
    }
    if (error && error != std::errc::no_such_file_or_directory) {
      throw InputError(fmt::format("cannot move {} out of this run's way: {}. Choose another --output_dir.",
                                   checkpoint(step).string(), error.message()));
    }
  }
  engine_.barrier();
  return target;
}

std::set<fs::path> OutputFolder::earlier_result(const fs::path& input) const {
  constexpr auto kStems = std::to_array<std::string_view>(
      {"diffusion_pytorch_model", "pytorch_lora_weights", "learned_embeds", "single_file."});
  std::set<fs::path> names;
  for (const fs::path& entry : entries_of(path_)) {
    const std::string name = entry.filename();
    const bool weights = std::ranges::any_of(kStems, [&](std::string_view stem) { return name.starts_with(stem); }) &&
                         name.find(".safetensors") != std::string::npos;
    if (std::error_code ignored; weights && !fs::equivalent(entry, input, ignored)) {
      names.insert(name);
    }
    if (name.starts_with(kStems.front()) && is_file(path_ / "config.json")) {
      names.insert("config.json");
    }
  }
  if (is_written_card(path_ / "README.md")) {
    names.insert("README.md");
  }
  return names;
}

std::vector<std::string> OutputFolder::publish_result(const std::function<void(const fs::path&)>& save,
                                                      const fs::path& input) {
  const fs::path staging = path_ / kStagingName;
  if (is_folder(staging) && !fs::is_empty(staging)) { // It may hold a whole result that could not be moved in.
    make_way(path_, {kStagingName});
  }
  fs::remove_all(staging);
  fs::create_directory(staging);
  auto discard = c10::make_scope_exit([&] {
    std::error_code ignored;
    fs::remove_all(staging, ignored);
  });
  save(staging);
  discard.release(); // From here on a failure leaves the result where its message says.

  std::vector<std::string> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(staging)) {
    if (entry.is_regular_file()) {
      files.push_back(entry.path().lexically_relative(staging));
    }
  }
  std::ranges::sort(files);
  std::set<fs::path> earlier = earlier_result(input);
  Moves arrivals;
  for (const fs::path& entry : entries_of(staging)) {
    earlier.insert(entry.filename());
    arrivals.emplace_back(entry, path_ / entry.filename());
  }
  replace(path_, earlier, arrivals);
  fs::remove(staging);
  return files;
}

void OutputFolder::make_way(const fs::path& root, const std::set<fs::path>& names) {
  replace(root, names, {});
}

void OutputFolder::replace(const fs::path& root, const std::set<fs::path>& names, const Moves& arrivals) {
  fs::path& target = superseded_[root];
  Moves moves;
  std::vector<std::string> moved;
  for (const fs::path& name : names) {
    if (fs::exists(fs::symlink_status(root / name))) {
      target = target.empty() ? superseded_after(last_superseded(root), root) : target;
      fs::create_directories((target / name).parent_path());
      moves.emplace_back(root / name, target / name);
      moved.push_back(name);
    }
  }
  moves.insert(moves.end(), arrivals.begin(), arrivals.end());
  std::size_t done = 0;
  auto undo = c10::make_scope_exit([&] {
    for (std::error_code ignored; done-- > 0;) {
      fs::rename(moves[done].second, moves[done].first, ignored);
    }
  });
  for (; done < moves.size(); ++done) {
    fs::rename(moves[done].first, moves[done].second);
  }
  undo.release();
  if (!moved.empty()) {
    console_.say(
        fmt::format("note: what an earlier run made is now in {}: {}.", target.string(), fmt::join(moved, ", ")));
  }
}

void OutputFolder::adopt_plan(bool keep) const {
  if (const fs::path plan = path_ / kNewPlanName; keep && is_file(plan)) {
    fs::rename(plan, path_ / kPlanName);
  } else {
    fs::remove(plan);
  }
}

void OutputFolder::sweep() const {
  for (const fs::path& entry : engine_.local_rank() == 0 ? entries_of(path_) : std::vector<fs::path>()) {
    const std::string name = entry.filename();
    if (name.starts_with(fmt::format(".{}", kCheckpointPrefix)) && name.find(".partial-") != std::string::npos) {
      std::error_code ignored; // Another machine may be removing it too.
      fs::remove_all(entry, ignored);
    }
  }
  engine_.barrier();
}

fs::path file_for_plan(const fs::path& output_dir) {
  return output_dir / (is_file(output_dir / "metrics.jsonl") ? kNewPlanName : kPlanName);
}

} // namespace dt::examples
