"""Makes a bundle's programs ready to run, in the places where a build would have left them."""

import hashlib
import json
import platform
import sys
import tarfile
from pathlib import Path

import machine
from machine import UnfitError

ARCHIVE = "programs.tar.xz"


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


def open_mpi_variables(build: Path) -> dict[str, str]:
    """Distributions compile each folder's path in, so a prefix alone would not move them."""
    variables: dict[str, str] = {}
    for project, folder in (("OPAL", "openmpi"), ("PMIX", "pmix")):
        places = {"PREFIX": "", "SYSCONFDIR": "etc", "PKGLIBDIR": f"lib/{folder}", "PKGDATADIR": f"share/{folder}"}
        variables |= {f"{project}_{name}": str(build / place) for name, place in places.items()}
    return variables | {
        "PMIX_MCA_mca_base_component_path": str(build / "lib/pmix"),
        "HWLOC_PLUGINS_PATH": str(build / "lib/hwloc"),  # The machine's own would be for another hwloc.
        "OMPI_MCA_plm": "isolated",  # Any other looks for ssh.
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # Containers forbid reading another process's memory.
    }


def unpack(build: Path) -> dict[str, str]:
    """Returns the variables with which the programs find their libraries, and each other."""
    manifest = json.loads(machine.MANIFEST.read_text())
    torch = find_torch(manifest)
    archive, stamp = machine.ROOT / ARCHIVE, build / "unpacked"
    if not stamp.exists() or stamp.read_text() != manifest["sha256"]:
        if not archive.exists() or hashlib.sha256(archive.read_bytes()).hexdigest() != manifest["sha256"]:
            raise UnfitError(f"{archive} is missing or damaged. Copy the bundle again.")
        stamp.unlink(missing_ok=True)
        with tarfile.open(archive) as files:
            files.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4 on.
            files.extractall(build)
        stamp.write_text(manifest["sha256"])
    # As under an installed dt_launch, the rest of CUDA is left to LibTorch's own run paths.
    cuda = [file.parent for name in ("cudart", "nccl") for file in torch.parent.glob(f"nvidia/*/lib/lib{name}.so.*")]
    return open_mpi_variables(build) | {
        "VIPSHOME": str(build),  # The checks read no HEIC, and the machine's own plug-ins would be for another libvips.
        "PATH": machine.in_front("PATH", build / "bin"),
        "LD_LIBRARY_PATH": machine.in_front("LD_LIBRARY_PATH", torch / "lib", *cuda, build / "lib"),
    }
