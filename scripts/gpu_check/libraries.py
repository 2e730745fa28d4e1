"""The system's files that a bundle takes along: Open MPI, and the libraries that its programs load."""

import re
import shutil
from pathlib import Path

import machine
from machine import UnfitError

# The other machine has these, since its Python and torch need them too. An older copy would break those.
EVERYWHERE = re.compile(r"ld-linux.*|lib(c|m|mvec|dl|rt|pthread|util|resolv|stdc\+\+|gcc_s)\.so.*")
# A bundle's ranks stay on one machine, so they need no fabric, scheduler or debugger, nor the libraries for those.
NEEDLESS_PLUGINS = re.compile("ucx|ucc|uct|ofi|psm|openib|usnic|hcoll|cuda|slurm|gridengine|lsf|_tm|rsh|flux|romio|dbg")


def binaries_in(folder: Path) -> list[Path]:
    def is_binary(file: Path) -> bool:
        with file.open("rb") as stream:
            return stream.read(4) == b"\x7fELF"

    return [file for file in sorted(folder.rglob("*")) if file.is_file() and not file.is_symlink() and is_binary(file)]


def loaded_by(binaries: list[Path]) -> dict[str, Path]:
    """The libraries that the loader finds for them, by name."""
    listing = machine.ask("ldd", *binaries)[1]
    return {name: Path(path) for name, path in re.findall(r"^\s*(\S+) => (/.*) \(0x", listing, re.MULTILINE)}


def open_mpi_folders() -> dict[str, Path]:
    version = machine.ask("mpirun", "--version")[1].partition("\n")[0]
    if not re.search(r"\((Open MPI|OpenRTE)\) 4\.", version):
        raise UnfitError(f"a bundle takes Open MPI 4, as in Debian 12 and Ubuntu 24.04, and here is {version!r}.")
    listing = machine.ask("ompi_info", "--path", "all", "--parsable")[1]
    return {name: Path(path) for name, path in re.findall(r"^path:(\w+):(.*)", listing, re.MULTILINE)}


def copy_files(source: Path, pattern: str, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for file in source.glob(pattern):
        if not NEEDLESS_PLUGINS.search(file.name):
            shutil.copy(file, target)


def add_open_mpi(programs: Path) -> None:
    """unpack.open_mpi_variables tells Open MPI of these places."""
    folders = open_mpi_folders()
    shutil.copy(str(shutil.which("mpirun")), programs / "bin/mpirun")
    copy_files(folders["pkglibdir"], "*.so", programs / "lib/openmpi")
    copy_files(folders["pkgdatadir"], "help-*.txt", programs / "share/openmpi")
    # PMIx, through which ranks reach mpirun, has plugins and messages of its own. They lie near its library.
    for name, library in loaded_by(binaries_in(programs / "lib/openmpi")).items():
        if name.startswith("libpmix.so"):
            copy_files(library.resolve().parent / "pmix", "*.so", programs / "lib/pmix")
            copy_files(library.resolve().parents[1] / "share/pmix", "help-*.txt", programs / "share/pmix")


def add_needed(programs: Path, torch: Path) -> None:
    """Copies the libraries that anything in the folder loads, but for those that come with torch."""
    with_torch = {file.name for folder in (torch, *torch.parent.glob("nvidia/*")) for file in folder.glob("lib/*")}
    own = {file.name for file in binaries_in(programs)}
    launcher = programs / "bin/dt_launch"
    shared = loaded_by([file for file in binaries_in(programs) if file != launcher])
    # libvips brings OpenSSL, expat and more. On LD_LIBRARY_PATH they would displace the ones that Python needs.
    (programs / "lib/dt_launch").mkdir()
    for name, library in loaded_by(binaries_in(programs)).items():
        if name not in with_torch | own and not EVERYWHERE.fullmatch(name):
            shutil.copy(library, programs / ("lib" if name in shared else "lib/dt_launch") / name)
    succeeded, said = machine.ask("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib/dt_launch", launcher)
    if not succeeded:
        raise UnfitError(f"patchelf cannot change {launcher}: {said}")


def least_glibc(programs: Path) -> str:
    listing = machine.ask("readelf", "--version-info", "--wide", *binaries_in(programs))[1]
    return f"2.{max(map(int, re.findall(r'Name: GLIBC_2[.]([0-9]+)', listing)))}"
