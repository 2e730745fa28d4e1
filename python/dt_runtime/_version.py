"""Refuses another torch than the one that the extension was built for, before loading it could crash."""

import json
from pathlib import Path

import torch

_record = Path(__file__).with_name("build.json")
if not _record.exists():
    raise ImportError(f"{_record.parent} is dt_runtime's source, which has not been built. Run: pip install .")
_built = json.loads(_record.read_text())
if _built["torch"] != str(torch.__version__):
    raise ImportError(
        f"dt_runtime was built for torch {_built['torch']}, but this is torch {torch.__version__}. "
        "Go back to that torch, or install dt again from its source with --force-reinstall --no-deps --no-cache-dir."
    )

__version__: str = _built["dt"]
