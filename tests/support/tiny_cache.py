"""Keeps the tiny pipelines between runs, so that a test that only needs their files does not import diffusers."""

import hashlib
import importlib
import shutil
import tempfile
from pathlib import Path

SOURCES = [
    Path(__file__).with_name("tiny_flux.py"),
    Path(__file__).with_name("tiny_sd.py"),
    Path(__file__).parents[2] / "requirements" / "test.txt",
]


def copy_tiny_pipeline(family: str, cache: Path, to: Path) -> Path:
    """Copies a family's pipeline into `to`. It is made anew when its source, or a library's version, has changed."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in SOURCES)).hexdigest()[:16]
    kept = cache / f"{family}-{digest}"
    if not kept.is_dir():
        module = importlib.import_module("support.tiny_flux" if family == "flux" else "support.tiny_sd")
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            made = getattr(module, f"save_tiny_{family}")(Path(scratch) / family)
            try:
                made.rename(kept)
            except OSError:
                if not kept.is_dir():  # Otherwise a run in parallel was first.
                    raise
    return shutil.copytree(kept, to, dirs_exist_ok=True)
