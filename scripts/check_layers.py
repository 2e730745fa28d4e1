"""Checks that includes point down the order of the folders, and that no Python modules import each other.

usage: python scripts/check_layers.py [ROOT]
"""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may include from those after it.
LAYERS = ["launcher", "examples", "python", "runtime", "partition", "offload", "comm", "simulator", "base"]
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]')


def objection(root: Path, source: str, header: str) -> str | None:
    """Says why `source` may not include `header`, if it may not."""
    is_public = header.startswith("dt/")
    owner = header.partition("/")[0]
    if is_public:
        owner = "base" if (root / "base/include" / header).exists() else "runtime"
    user = source.partition("/")[0]
    if ".." in header.split("/"):
        return "name it from the root of the project"
    if header.startswith("runtime/plan/") and user == "runtime" and not source.startswith("runtime/plan/"):
        return "the planner uses the engine, and never the reverse"
    if owner not in LAYERS or owner == user:
        return None
    if LAYERS.index(owner) < LAYERS.index(user):
        return f"{owner}/ is above {user}/"
    if user in ("examples", "python") and owner != "base" and not is_public:
        return f"{user}/ may use only the public API and base/"
    if owner == "examples" and source != "launcher/main.cpp":
        return "only launcher/main.cpp knows the built-in programs"
    return None


def wrong_includes(root: Path) -> Iterator[str]:
    for file in sorted(file for layer in LAYERS for file in (root / layer).rglob("*")):
        if file.name.endswith((".cpp", ".cu", ".h", ".cpp.in")):
            source = file.relative_to(root).as_posix()
            for number, line in enumerate(file.read_text().splitlines(), start=1):
                if (found := INCLUDE.match(line)) and (reason := objection(root, source, found[1])):
                    yield f"{source}:{number}: may not include {found[1]}: {reason}."


def imported_by(file: Path, package: tuple[str, ...], modules: set[str]) -> Iterator[str]:
    """Imports inside functions count too, since that is how a cycle is usually hidden."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) - node.level + 1] if node.level else ()
            origin = ".".join([*start, *filter(None, [node.module])])
            yield from (name if (name := f"{origin}.{alias.name}") in modules else origin for alias in node.names)


def import_cycles(folder: Path) -> Iterator[str]:
    """Yields one cycle among the modules under `folder`, if there is any."""
    paths = [file.relative_to(folder) for file in sorted(folder.rglob("*.py*")) if file.suffix in (".py", ".pyi")]
    files = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in paths}
    graph = {name: set(imported_by(folder / path, path.parent.parts, set(files))) for name, path in files.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"these modules import each other: {' -> '.join(reversed(error.args[1]))}."


def main() -> int:
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1]
    faults = list(wrong_includes(root))
    for folder in ("python", "scripts/gpu_check", "bench", "bench/fitting"):
        faults += import_cycles(root / folder)
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
