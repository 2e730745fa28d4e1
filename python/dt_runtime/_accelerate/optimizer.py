"""A script's optimizer, as `prepare` returns it."""

from accelerate.optimizer import AcceleratedOptimizer

from dt_runtime._torch.optimizer import ManagedOptimizer


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """The engine keeps the loss scale, so it is the engine that knows of a skipped step."""

    def __init__(self, managed: ManagedOptimizer) -> None:
        super().__init__(managed.optimizer, device_placement=False)
        self.managed = managed

    @property
    def step_was_skipped(self) -> bool:
        return self.managed.skipped
