#include "launcher/sandbox.h"

#include <dt/errors.h>

#include <fcntl.h>
#include <fmt/format.h>
#include <linux/landlock.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>
#include <sstream>

#include "base/descriptor.h"
#include "base/environment.h"
#include "base/process.h"

namespace dt::launcher {
namespace {

using Path = std::filesystem::path;

void require(bool succeeded, const std::string& what) {
  if (!succeeded) {
    throw InputError(fmt::format("the dry run cannot shield your files: {} failed ({}).", what,
                                 std::generic_category().message(errno)));
  }
}

bool write_setting(const char* file, const std::string& text) {
  std::ofstream stream(file);
  return static_cast<bool>(stream << text << std::flush);
}

/// Returns false if the system forbids it. The user keeps their own id.
bool enter_namespaces() {
  const std::string user = fmt::format("{0} {0} 1", ::geteuid());
  const std::string group = fmt::format("{0} {0} 1", ::getegid());
  const bool entered =
      ::unshare(CLONE_NEWNS | CLONE_NEWNET) == 0 ||
      (::unshare(CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET) == 0 && write_setting("/proc/self/setgroups", "deny") &&
       write_setting("/proc/self/uid_map", user) && write_setting("/proc/self/gid_map", group));
  return entered && ::mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

/// An attempt that fails half way leaves a process of no use, so a child makes the first.
bool allows_namespaces() {
  return Process([] { std::_Exit(enter_namespaces() ? 0 : 1); }, SIGKILL).wait() == 0;
}

/// The ranks meet over it.
void start_loopback() {
  const Descriptor socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{.ifr_ifrn = {"lo"}};
  request.ifr_flags = IFF_UP;
  require(::ioctl(socket.number(), SIOCSIFFLAGS, &request) == 0, "starting a network of its own");
}

/// The kernel writes a blank in a path as \040, and so on.
Path unescaped(const std::string& field) {
  std::string path;
  for (std::size_t at = 0; at < field.size(); at += field[at] == '\\' ? 4 : 1) {
    path += field[at] == '\\' ? static_cast<char>(std::stoi(field.substr(at + 1, 3), nullptr, 8)) : field[at];
  }
  return path;
}

/// Builds the view below a folder in memory. An overlay cannot reach into other mounts, so a folder that has any below
/// it is made anew, and each of its entries is shown in turn.
class ShieldedView {
 public:
  ShieldedView(const Path& scratch, const std::vector<std::string>& arguments)
      : scratch_(scratch), root_(scratch / "root") {
    std::ifstream mounts("/proc/self/mountinfo");
    for (std::string line; std::getline(mounts, line);) {
      std::string field;
      std::istringstream(line) >> field >> field >> field >> field >> field;
      split_above(unescaped(field));
    }
    // An overlay must copy each folder on the way to a write, and cannot copy one that belongs to another user.
    split_foreign(".");
    split_foreign(environment_variable("HOME"));
    for (const std::string& word : arguments) {
      split_foreign(word.substr(word.find('=') + 1));
    }
  }

  [[nodiscard]] const Path& root() const { return root_; }

  void show(const Path& path) {
    const Path target = root_ / path.relative_path();
    std::error_code ignored;
    const auto status = std::filesystem::symlink_status(path, ignored);
    if (is_symlink(status)) {
      copy_symlink(path, target, ignored);
    } else if (is_regular_file(status)) {
      show_file(path, target);
    } else if (is_directory(status)) {
      create_directory(target, path, ignored);
      show_folder(path, target);
    }
  }

 private:
  /// A file up to this size is copied, so that a log beside the script can be added to.
  static constexpr std::uintmax_t kLargestCopied = 64 << 10;

  void split_above(Path path) {
    while (path.has_relative_path()) {
      split_.insert(path = path.parent_path());
    }
  }

  void split_foreign(const Path& given) {
    std::error_code ignored;
    Path path = std::filesystem::weakly_canonical(std::filesystem::absolute(given, ignored), ignored);
    for (; path.has_relative_path(); path = path.parent_path()) {
      if (struct stat facts{}; ::stat(path.c_str(), &facts) == 0 && S_ISDIR(facts.st_mode) &&
                               ::stat(path.parent_path().c_str(), &facts) == 0 && facts.st_uid != ::geteuid()) {
        split_above(path);
        return;
      }
    }
  }

  static void show_read_only(const Path& path, const Path& target) {
    if (::mount(path.c_str(), target.c_str(), nullptr, MS_BIND, nullptr) == 0) {
      mount_attr read_only{.attr_set = MOUNT_ATTR_RDONLY};
      require(::mount_setattr(AT_FDCWD, target.c_str(), 0, &read_only, sizeof(read_only)) == 0,
              "making " + path.string() + " read-only");
    }
  }

  static void show_file(const Path& path, const Path& target) {
    std::error_code ignored;
    if (file_size(path, ignored) > kLargestCopied || !copy_file(path, target, ignored)) {
      std::ofstream{target}.close();
      show_read_only(path, target);
    }
  }

  void show_folder(const Path& path, const Path& target) {
    std::error_code ignored;
    if (path == "/proc" || path == "/sys" || path == "/dev") {
      require(::mount(path.c_str(), target.c_str(), nullptr, MS_BIND | MS_REC, nullptr) == 0,
              "showing " + path.string());
    } else if (split_.contains(path)) {
      permissions(target, std::filesystem::perms::owner_all, std::filesystem::perm_options::add, ignored);
      for (const auto& entry : std::filesystem::directory_iterator(path, ignored)) {
        show(entry.path());
      }
    } else if (!overlay(path, target)) {
      show_read_only(path, target);
    }
  }

  /// The lower folder is named by its descriptor, since an option cannot hold every character of a name.
  bool overlay(const Path& path, const Path& target) {
    const Path layer = scratch_ / std::to_string(layers_++);
    create_directories(layer / "work");
    create_directory(layer / "upper", path);
    const Descriptor lower(::open(path.c_str(), O_PATH | O_CLOEXEC));
    const std::string options =
        fmt::format("lowerdir=/proc/self/fd/{0},upperdir={1}/upper,workdir={1}/work", lower.number(), layer.string());
    return ::mount("overlay", target.c_str(), "overlay", 0, (options + ",userxattr").c_str()) == 0;
  }

  Path scratch_;
  Path root_;
  std::set<Path> split_;
  int layers_ = 0;
};

void enter_view(const std::vector<std::string>& arguments) {
  const Path here = std::filesystem::current_path();
  const Path scratch = "/proc/fs"; // Every Linux has this folder, and no script misses what the mount hides.
  require(::mount("tmpfs", scratch.c_str(), "tmpfs", 0, nullptr) == 0, "mounting memory for its writes");
  ShieldedView view(scratch, arguments);
  view.show("/");
  view.show("/dev/shm");
  require(::chroot(view.root().c_str()) == 0 && ::chdir(here.c_str()) == 0, "entering its view of the files");
}

/// Landlock needs no privilege, but can only forbid. The Python package empties the folder at the end.
void allow_only_scratch(bool has_ranks) {
  constexpr std::uint64_t kWritesOfVersion1 =
      ((LANDLOCK_ACCESS_FS_MAKE_SYM << 1) - 1) &
      ~(LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR);
  constexpr std::uint64_t kRefer = 1 << 13;
  constexpr std::uint64_t kTruncate = 1 << 14;
  constexpr std::uint64_t kConnectTcp = 1 << 1;
  const long version = ::syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION);
  if (version < 1) {
    throw InputError(
        "the dry run cannot shield your files, since this system allows neither namespaces nor Landlock. Run it on "
        "another machine, which needs no GPU.");
  }
  const std::array<std::uint64_t, 2> handled{
      kWritesOfVersion1 | (version >= 2 ? kRefer : 0) | (version >= 3 ? kTruncate : 0),
      version >= 4 && !has_ranks ? kConnectTcp : 0};
  const Path scratch = std::filesystem::temp_directory_path() / fmt::format("dt-dry-run-{}", ::geteuid());
  struct stat facts{};
  ::mkdir(scratch.c_str(), S_IRWXU);
  require(::lstat(scratch.c_str(), &facts) == 0 && S_ISDIR(facts.st_mode) && facts.st_uid == ::geteuid(),
          "making " + scratch.string());
  const Descriptor rules(static_cast<int>(::syscall(SYS_landlock_create_ruleset, &handled, sizeof(handled), 0)));
  for (const Path& folder : {scratch, Path("/dev")}) {
    const Descriptor opened(::open(folder.c_str(), O_PATH | O_CLOEXEC));
    const landlock_path_beneath_attr rule{.allowed_access = handled[0], .parent_fd = opened.number()};
    require(::syscall(SYS_landlock_add_rule, rules.number(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0) == 0, "Landlock");
  }
  require(
      ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 && ::syscall(SYS_landlock_restrict_self, rules.number(), 0) == 0,
      "Landlock");
  for (const char* variable : {"DT_DRY_RUN_FOLDER", "TMPDIR", "HF_DATASETS_CACHE", "HF_MODULES_CACHE"}) {
    ::setenv(variable, scratch.c_str(), 1);
  }
  std::cerr << fmt::format(
      "note: this system forbids namespaces, so the dry run can write only in {}, which it empties "
      "afterwards. Give the script an output folder there.\n",
      scratch.string());
}

} // namespace

void enter_sandbox(const std::vector<std::string>& arguments, bool has_ranks) {
  if (allows_namespaces()) {
    require(enter_namespaces(), "entering namespaces");
    start_loopback();
    enter_view(arguments);
  } else {
    allow_only_scratch(has_ranks);
  }
}

} // namespace dt::launcher
