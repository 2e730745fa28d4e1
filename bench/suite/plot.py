"""The image in docs/benchmarks.md."""

import sys
from pathlib import Path

from suite.figures import Figure
from suite.setting import install_packages

PANELS = {
    ": step": "Seconds for a step",
    ": a rank's peak for a parameter": "A rank's peak host memory, bytes for a parameter",
}


def colour(contender: str) -> str:
    if contender.startswith("dt"):
        return "#1f6fb2"
    return "#b8b8b8" if "Torch" in contender else "#e08a2e"


def draw(figures: list[Figure], device: str, file: Path) -> None:
    sys.path.append(str(install_packages()))
    from matplotlib.figure import Figure as Canvas  # type: ignore[import-not-found]

    names = [figure.name.removesuffix(": step") for figure in figures if figure.name.endswith(": step")]
    if any(name.endswith("alone") for name in names):  # Both rows time the same floor.
        names = [name for name in names if not name.endswith("alone, offloaded")]
    names.sort(key=lambda name: "Torch" in name)
    by_name = {figure.name: figure for figure in figures}
    canvas = Canvas(figsize=(10, 1.2 + 0.34 * len(names)), layout="constrained")
    for axes, (ending, title) in zip(canvas.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        for place, name in enumerate(names):
            if figure := by_name.get(name + ending):
                least, most = min(figure.samples), max(figure.samples)
                spread = [[figure.median - least], [most - figure.median]] if most > least else None
                axes.barh(place, figure.median, xerr=spread, color=colour(name), capsize=2)
                axes.annotate(f"{figure.median:.3g}", (most, place), (5, 0), textcoords="offset points", va="center")
        axes.set_yticks(range(len(names)), [name.replace("alone, offloaded", "alone") for name in names])
        axes.set_ylim(len(names) - 0.5, -0.5)
        axes.margins(x=0.12)
        axes.set_xlabel(title)
        axes.spines[["top", "right"]].set_visible(False)
    where = "on the CPU: the runtime's overhead, not a GPU's speed" if device == "cpu" else "on the GPU"
    canvas.suptitle(f"FLUX in bf16 at stage 3, {where}")
    canvas.savefig(file, dpi=110)
