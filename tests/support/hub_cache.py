"""Lays a folder out as the Hugging Face Hub's client caches a repository."""

import hashlib
import os
from pathlib import Path


def lay_out(cache: Path, repository: str, folder: Path, kind: str = "model", revision: str = "main") -> Path:
    """Gives the snapshot's folder. Point HF_HUB_CACHE or --cache_dir at `cache`."""
    root = cache / f"{kind}s--{repository.replace('/', '--')}"
    commit = hashlib.sha1(revision.encode()).hexdigest()
    snapshot = root / "snapshots" / commit
    for name in ("blobs", "refs"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "refs" / revision).write_text(commit)
    for path in filter(Path.is_file, folder.rglob("*")):
        content = path.read_bytes()
        blob = root / "blobs" / hashlib.sha256(content).hexdigest()
        blob.write_bytes(content)
        link = snapshot / path.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot
