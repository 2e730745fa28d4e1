"""What a row of the benchmark finds."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass


class BenchError(Exception):
    """Ends a row, and says why."""


@dataclass
class Figure:
    name: str
    #: One for each round. A figure that is the same on every run has one.
    samples: list[float]
    #: Empty for a ratio.
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.median <= self.at_most
        return None if self.at_least is None else self.median >= self.at_least

    def record(self) -> dict[str, object]:
        return {**asdict(self), "median": self.median, "met": self.met}

    def __str__(self) -> str:
        spread = f"({min(self.samples):.3g} to {max(self.samples):.3g})" if len(self.samples) > 1 else ""
        goal = f"at most {self.at_most:g}" if self.at_most is not None else f"at least {self.at_least or 0:g}"
        verdict = "" if self.met is None else f"goal {goal}: {'met' if self.met else 'MISSED'}"
        return f"{self.name:<66}{self.median:>8.3f} {self.unit:<5}{spread:<20}{verdict}".rstrip()


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that a slow spell of the machine cancels."""
    return [one / other for one, other in zip(above, below, strict=True)]
