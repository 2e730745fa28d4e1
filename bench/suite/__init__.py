"""What bench/run runs. docs/benchmarks.md has the methods and the results."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The published models' dimensions, and the command lines that are planned for them.
sys.path.append(str(ROOT / "bench/fitting"))
