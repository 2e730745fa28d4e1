"""Installs a bundle's wheels and programs into the build folder, where the checks expect a build's."""

import hashlib
import json
import platform
import re
import shutil
import sys
import zipfile
from pathlib import Path

import machine
from machine import UnfitError

WHEELS = "wheels"
#: This archive holds the C++ suites.
PROGRAMS = "suites.zip"
SUITES = ["runtime_cuda_test", "comm_cuda_test"]
#: The build folder is laid out as a Python environment, since the wheel finds its MPI by that layout.
PACKAGE = Path("lib/python3/site-packages/dt_runtime")
LAUNCHER = "#!/usr/bin/env python3\nfrom _dt_launch import main\n\nmain()\n"
MPI_VARIABLES = {
    "OMPI_MCA_plm": "isolated",  # Any other looks for ssh.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_osc": "^ucx",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # Containers forbid reading another process's memory.
}


def digest(bundle: Path) -> str:
    checksum = hashlib.sha256()
    for file in sorted([*bundle.glob(f"{WHEELS}/*.whl"), *bundle.glob(PROGRAMS)]):
        checksum.update(file.read_bytes())
    return checksum.hexdigest()


def find_torch(manifest: dict[str, str]) -> Path:
    """Refuses a machine that the programs were not built for, where they would fail with a loader's message."""
    torch = machine.find_libtorch()
    versions = machine.matching_lines(torch / "version.py", r"^__version__ = '(.*)'") if torch else []
    found = {"python": "{}.{}".format(*sys.version_info), "torch": "".join(versions), "processor": platform.machine()}
    if not torch or any(manifest[name] != value for name, value in found.items()):
        wanted, there = (", ".join(f"{key} {side[key] or 'missing'}" for key in found) for side in (manifest, found))
        raise UnfitError(
            f"this bundle is for {wanted}, but python3 ({sys.executable}) has {there}. "
            "Activate the right environment, or make a bundle for this one."
        )
    glibc = platform.libc_ver()[1] or "0"
    if [*map(int, glibc.split("."))] < [*map(int, manifest["glibc"].split("."))]:
        raise UnfitError(
            f"this bundle needs glibc {manifest['glibc']}, and here is {glibc}. Make it on an older system."
        )
    return torch


def install(wheel: Path, build: Path) -> None:
    """The machine's Python may have no pip."""
    with zipfile.ZipFile(wheel) as files:
        for member in files.infolist():
            member.filename, is_data = re.subn(r"^[^/]+\.data/data/(?=.)", "", member.filename)
            if not member.is_dir():
                file = files.extract(member, build if is_data else build / PACKAGE.parent)
                Path(file).chmod(member.external_attr >> 16 & 0o777)


def lay_out(build: Path) -> None:
    shutil.rmtree(build / PACKAGE, ignore_errors=True)
    for wheel in machine.ROOT.glob(f"{WHEELS}/*.whl"):
        install(wheel, build)
    (build / "bin/dt_launch").write_text(LAUNCHER)
    shutil.unpack_archive(machine.ROOT / PROGRAMS, build / "bin")
    for name in ("dt_launch", *SUITES):
        (build / "bin" / name).chmod(0o755)
    for link, target in (("bin/dt_nccl_probe", "dt/dt_nccl_probe"), ("cuda_stand_in", "cuda_stand_in")):
        (build / link).unlink(missing_ok=True)
        (build / link).symlink_to(build / PACKAGE / "libexec" / target)


def unpack(build: Path) -> dict[str, str]:
    """Returns the variables with which the programs find their libraries, and each other."""
    manifest = json.loads(machine.MANIFEST.read_text())
    torch = find_torch(manifest)
    stamp, version = build / "unpacked", f"{manifest['sha256']} in {build}"
    if not stamp.exists() or stamp.read_text() != version:
        if digest(machine.ROOT) != manifest["sha256"]:
            raise UnfitError(f"a wheel or a program in {machine.ROOT} is missing or damaged. Copy the bundle again.")
        stamp.unlink(missing_ok=True)
        lay_out(build)
        stamp.write_text(version)
    # As under an installed dt_launch, the rest of CUDA is left to LibTorch's own run paths.
    cuda = [file.parent for name in ("cudart", "nccl") for file in torch.parent.glob(f"nvidia/*/lib/lib{name}.so.*")]
    return MPI_VARIABLES | {
        "DT_TORCH_DIR": str(torch),
        "PATH": machine.in_front("PATH", build / "bin"),
        "PYTHONPATH": machine.in_front("PYTHONPATH", build / PACKAGE.parent),
        "LD_LIBRARY_PATH": machine.in_front("LD_LIBRARY_PATH", torch / "lib", *cuda),
    }
