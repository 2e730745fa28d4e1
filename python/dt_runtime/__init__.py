"""dt's training runtime: `Engine` for a loop of your own, and `Accelerator` for scripts written for accelerate."""

from typing import TYPE_CHECKING

from dt_runtime import _ucx  # noqa: F401
from dt_runtime._version import __version__

# isort: split
from dt_runtime._C import (
    Adafactor,
    AdamW,
    BuildEmpty,
    Checkpoint,
    Config,
    DamagedCheckpoint,
    Engine,
    InputError,
    MemoryReport,
    NonFiniteGradient,
    Optimizer,
    OptimizerOptions,
    ParameterGroup,
    PendingCheckpoint,
    Prodigy,
    ResidentGuard,
    StepResult,
    TrainedModel,
    Weights,
    is_paged,
    report_progress,
    save_checkpoint,
)

if TYPE_CHECKING:
    from dt_runtime._accelerate.accelerator import Accelerator
else:

    def __getattr__(name: str) -> object:
        if name != "Accelerator":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dt_runtime._accelerate.accelerator import Accelerator  # Importing accelerate takes seconds.

        return Accelerator


__all__ = [
    "Accelerator",
    "Adafactor",
    "AdamW",
    "BuildEmpty",
    "Checkpoint",
    "Config",
    "DamagedCheckpoint",
    "Engine",
    "InputError",
    "MemoryReport",
    "NonFiniteGradient",
    "Optimizer",
    "OptimizerOptions",
    "ParameterGroup",
    "PendingCheckpoint",
    "Prodigy",
    "ResidentGuard",
    "StepResult",
    "TrainedModel",
    "Weights",
    "__version__",
    "is_paged",
    "report_progress",
    "save_checkpoint",
]
