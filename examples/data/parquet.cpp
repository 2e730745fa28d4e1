#include "examples/data/parquet.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/files.h"
#include "base/process.h"
#include "base/text.h"
#include "dt/errors.h"
#include "dt/rehearsal.h"
#include "examples/data/digest.h"

namespace dt::examples {
namespace {

namespace fs = std::filesystem;

// dt_parquet ends with this status when the fault is the cache's and not the file's.
constexpr int kCannotWrite = 3;

fs::path find_unpacker() {
  fs::path program = fs::read_symlink("/proc/self/exe").parent_path() / "dt_parquet";
  if (!is_file(program)) {
    throw InputError("parquet is read by " + program.string() +
                     ", which this build lacks. Run scripts/setup, which installs Apache Arrow and builds it; or save "
                     "the data as images with a metadata.jsonl.");
  }
  return program;
}

std::string fault_of_start(const fs::path& file) {
  const std::string start = InputFile(file).head(32);
  if (is_git_lfs_pointer(start)) {
    return "it is a Git LFS pointer, whose file `git lfs pull` fetches.";
  }
  return start.starts_with("PAR") ? "" : start.empty() ? "the file is empty. Fetch it again." : "it is not parquet.";
}

void unpack(const fs::path& file, const std::vector<std::string>& columns, bool locked, Unpacked& result) {
  // Fixed names let what a killed run left be written over, but some file systems have no locks to guard them.
  const auto partial = [&](const fs::path& path) { return locked ? fs::path(path) += ".partial" : partial_name(path); };
  const fs::path rows = partial(result.rows);
  const fs::path images = partial(result.images);
  std::vector<std::string> words = {find_unpacker(), file, rows, images};
  words.insert(words.end(), columns.begin(), columns.end());
  const auto [status, complaint] = run_and_capture({.command = std::move(words)}, STDERR_FILENO);
  if (status == 0) {
    fs::rename(images, result.images);
    fs::rename(rows, result.rows);
    return;
  }
  std::error_code ignored;
  fs::remove(rows, ignored);
  fs::remove(images, ignored);
  const std::string cause = printable(trimmed(complaint).substr(0, 400));
  if (status == kCannotWrite) {
    throw InputError("cannot unpack " + printable(file.string()) + ": " + cause + ". Choose another --cache_dir.");
  }
  if (status == 127) { // The loader gives this status when a library is missing.
    throw InputError("dt_parquet does not start: " + cause + ". Run scripts/setup again.");
  }
  result.fault = "the parquet data is damaged or cut short (" + cause + "). Fetch it again, or leave it out.";
}

/// The stem does not depend on the file's contents, so that a start or a rehearsal finds the copy without reading them.
std::string cached_stem_of(const fs::path& file, const std::vector<std::string>& columns) {
  std::string recipe = fs::canonical(file).string() + ' ' + stamp_of(file);
  for (const std::string& column : columns) {
    recipe += '\0' + column;
  }
  return digest_of(recipe);
}

} // namespace

std::vector<Unpacked> unpack_parquet(const std::vector<fs::path>& files, const std::vector<std::string>& columns,
                                     const fs::path& cache_dir) {
  const fs::path folder = cache_dir / kCacheVersion / "parquet";
  std::vector<Unpacked> results;
  for (const fs::path& file : files) {
    const std::string stem = cached_stem_of(file, columns);
    results.push_back({folder / (stem + ".jsonl"), folder / (stem + ".images"), fault_of_start(file)});
  }
  const auto is_done = [](const Unpacked& result) {
    return !result.fault.empty() || (is_file(result.rows) && is_file(result.images));
  };
  // The first round takes the files that no other process is unpacking, and the second waits for the rest.
  for (const int mode : {LOCK_EX | LOCK_NB, LOCK_EX}) {
    for (std::size_t i = 0; i < files.size() && !rehearsing(); ++i) {
      if (is_done(results[i])) {
        continue;
      }
      make_writable_folder(folder, "--cache_dir");
      const Descriptor lock(open((results[i].rows.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
      const int error = TEMP_FAILURE_RETRY(flock(lock.number(), mode)) == 0 ? 0 : errno;
      if (error != EWOULDBLOCK && !is_done(results[i])) {
        unpack(files[i], columns, /*locked=*/error == 0, results[i]);
      }
    }
  }
  return results;
}

} // namespace dt::examples
