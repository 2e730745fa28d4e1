"""Runs clang-tidy on C++ files with the commands that build them, and remembers which have passed.

A header is checked through the sources that include it.
"""

import argparse
import functools
import hashlib
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from compile_commands import BUILD, ROOT, read_units

# The program itself: .venv/bin/clang-tidy would start a Python for each call.
CLANG_TIDY = Path(sysconfig.get_path("platlib")) / "clang_tidy/data/bin/clang-tidy"
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dt/clang-tidy"
# The versions of clang-tidy and LibTorch, and this script, bear on every verdict.
COMMON_INPUTS = [ROOT / "requirements/lint.txt", ROOT / "requirements/build.txt", Path(__file__).resolve()]
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Module:
    """Headers of a library, parsed once. A source imports them if it reaches a header that `users` matches."""

    users: str
    headers: str


# The libraries' headers would be most of the work. clang-tidy cannot write a precompiled header, but it does keep the
# modules that it builds. Some checks walk through all that a source imports, so each library is a module of its own.
MODULES = BUILD / "clang-tidy"
STANDARD_HEADERS = (
    "algorithm array atomic chrono cmath condition_variable deque filesystem fstream functional future iostream list "
    "map memory mutex numeric optional set span sstream thread unordered_map unordered_set variant vector"
)
LIBRARIES = {
    "boost": Module(r"boost/program_options.*", "boost/program_options.hpp"),
    "fmt": Module(r"fmt/.*", "fmt/format.h"),
    "json": Module(r"nlohmann/json\.hpp", "nlohmann/json.hpp"),
    "gtest": Module(r"gtest/.*|gmock/.*", "gmock/gmock.h"),
    "c10": Module(r"c10/core/.*", "c10/core/Event.h c10/core/Stream.h c10/core/impl/VirtualGuardImpl.h"),
    "tensors": Module(r"ATen/(core/Tensor\.h|ops/.*)", "dt_c10.h ATen/core/Tensor.h"),
    "dispatcher": Module(
        r"ATen/core/(dispatch/.*|ivalue\.h)|torch/(library|csrc/.*)\.h", "dt_tensors.h ATen/core/dispatch/Dispatcher.h"
    ),
    "operators": Module(
        r"ATen/ATen\.h|torch/(nn/.*|csrc/autograd/.*function\.h)",
        "dt_dispatcher.h dt_fmt.h torch/nn/module.h torch/nn/modules/linear.h",
    ),
}
# A module is built once for each setting of these. Its headers read no other macro that the build defines.
MODULE_MACROS = {"AT_PER_OPERATOR_HEADERS", "FMT_HEADER_ONLY", "NDEBUG"}


@functools.cache
def included_names(file: Path) -> list[str]:
    return [name.decode() for name in INCLUDE.findall(file.read_bytes())]


@dataclass
class Source:
    path: Path
    flags: list[str]

    @functools.cached_property
    def files(self) -> set[Path]:
        """The source, and every header of the project that it can reach."""
        folders = [Path(flag[2:]) for flag in self.flags if flag.startswith("-I")]
        found = {self.path}
        pending = [self.path]
        while pending:
            file = pending.pop()
            for name in included_names(file):
                headers = {(folder / name).resolve() for folder in [file.parent, *folders] if (folder / name).is_file()}
                pending += headers - found
                found |= headers
        return found

    def module_flags(self) -> list[str]:
        names = {name for file in self.files for name in included_names(file)}
        used = [key for key, module in LIBRARIES.items() if any(re.fullmatch(module.users, name) for name in names)]
        if not used:
            return []
        macros = {flag[2:].partition("=")[0] for flag in self.flags if flag.startswith("-D")}
        return [
            "-fmodules",
            "-fno-implicit-module-maps",
            "-fmodules-validate-system-headers",
            f"-fmodules-cache-path={MODULES}",
            f"-fmodule-map-file={MODULES}/module.modulemap",
            f"-isystem{MODULES}",
            *(f"-fmodules-ignore-macro={macro}" for macro in sorted(macros - MODULE_MACROS)),
            *(f"--include=dt_{key}.h" for key in used),
        ]

    def fingerprint(self) -> str:
        """Of all that the verdict depends on. It is the same in any copy of the project."""
        configs = [folder / ".clang-tidy" for folder in self.path.parents if folder.is_relative_to(ROOT)]
        files = [*COMMON_INPUTS, *filter(Path.exists, configs), *sorted(self.files)]
        digest = hashlib.sha256(shlex.join([*self.flags, *map(str, files)]).replace(str(ROOT), "").encode())
        for file in files:
            digest.update(hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()


def describe_modules() -> None:
    modules = {"standard": STANDARD_HEADERS} | {key: f"dt_standard.h {one.headers}" for key, one in LIBRARIES.items()}
    files = {f"dt_{key}.h": [f"#include <{name}>" for name in headers.split()] for key, headers in modules.items()}
    files["module.modulemap"] = [f'module dt_{key} [system] {{ header "dt_{key}.h" export * }}' for key in modules]
    files["empty.cpp"] = []
    MODULES.mkdir(exist_ok=True)
    for name, lines in files.items():
        file, text = MODULES / name, "".join(f"{line}\n" for line in lines)
        if not file.exists() or file.read_text() != text:  # A newer file would have its module built again.
            file.write_text(text)


def clang_tidy(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [CLANG_TIDY, "--quiet", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


@functools.cache
def build_modules(*flags: str) -> None:
    """Nothing is reported in a library, so its modules leave out the bodies of its functions.

    The standard library keeps them, since checks follow an argument into make_unique, or a lambda into a thread.
    A module that cannot be built is tried again by the source that needs it, which then shows the error.
    """
    nothing = ["--checks=-*,misc-unused-alias-decls", str(MODULES / "empty.cpp"), "--"]  # It insists on one check.
    clang_tidy(*nothing, *(flag for flag in flags if not flag.startswith("--include=")), "--include=dt_standard.h")
    clang_tidy(*nothing, *flags, "-Xclang", "-skip-function-bodies")


def clang_flags(command: list[str]) -> list[str]:
    """GCC's flags, without its precompiled header, which clang cannot read, its warnings and its code generation."""
    flags = []
    words = iter(command[1:])
    for word in words:
        if word in ("-o", "-c", "-include"):
            next(words)
        elif not word.startswith(("-W", "-O", "-fPI", "-ffp-")):
            flags.append(word)
    return flags


def read_sources() -> dict[Path, Source]:
    """Each is checked alone even where the build merges it, which shows that it includes what it needs."""
    sources = [Source(path, clang_flags(unit.command)) for unit in read_units() for path in unit.sources]
    return {source.path: source for source in sources if source.path.exists()}


def choose(sources: dict[Path, Source], files: list[Path]) -> list[Source]:
    chosen = [sources[file] for file in files if file in sources]
    for file in files:
        if not any(file in source.files for source in chosen):
            user = next((source for source in sources.values() if file in source.files), None)
            if user:
                chosen.append(user)
            else:
                print(f"{file.relative_to(ROOT)}: skipped, since this configuration does not compile it")
    return chosen


def check(source: Source) -> bool:
    record = PASSES / source.fingerprint()
    if record.exists():
        return True
    start = time.monotonic()
    module_flags = source.module_flags()
    if module_flags:
        build_modules(*source.flags, *module_flags)
    result = clang_tidy(source.path, "--", *source.flags, *module_flags)
    passed = result.returncode == 0
    if passed:
        record.touch()
    verdict = "passed" if passed else f"FAILED\n{result.stdout}"
    print(f"{source.path.relative_to(ROOT)} ({time.monotonic() - start:.1f} s): {verdict}", flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    sources = choose(read_sources(), [file.resolve() for file in arguments.files])
    PASSES.mkdir(parents=True, exist_ok=True)
    describe_modules()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        verdicts = list(pool.map(check, sources))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
