"""How the build compiles each of the project's sources."""

import json
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"


@dataclass(frozen=True)
class Unit:
    """One run of the compiler, on a source or on several that dt_merge_sources has joined."""

    sources: list[Path]
    command: list[str]


def sources_in(file: Path) -> list[Path]:
    if file.is_relative_to((BUILD / "merged").resolve()):
        return [ROOT / name for name in re.findall(r'#include "(.+)"', file.read_text())]
    return [] if file.is_relative_to(BUILD.resolve()) else [file]


def read_units() -> list[Unit]:
    database = BUILD / "compile_commands.json"
    if not database.exists():
        sys.exit(f"error: {database} is missing. Run scripts/setup first.")
    entries = json.loads(database.read_text())
    return [Unit(sources_in(Path(entry["file"]).resolve()), shlex.split(entry["command"])) for entry in entries]
