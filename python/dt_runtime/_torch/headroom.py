"""Makes room on the device when a script starts to validate."""

import torch

from dt_runtime import _C


class Headroom:
    """The engine fills what a training step leaves of the device with weights, and a script never says when it does
    other work. The sign of that is a module that runs without gradients, and has not done so in both of the last steps.
    """

    def __init__(self) -> None:
        self._usual: set[int] | None = None
        self._last: set[int] | None = None
        self._seen: set[int] = set()

    def before_forward(self, engine: _C.Engine, module: torch.nn.Module) -> None:
        if not torch.is_grad_enabled():
            self._seen.add(id(module))
            if self._usual is not None and id(module) not in self._usual:
                self._usual = None
                engine.trim()

    def after_step(self) -> None:
        self._usual = self._seen if self._last is None else self._seen & self._last
        self._last, self._seen = self._seen, set()
