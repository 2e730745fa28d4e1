"""accelerate's Accelerator, on dt's engine."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import DistributedDataParallelKwargs, GradScalerKwargs, InitProcessGroupKwargs

from dt_runtime import _C
from dt_runtime._accelerate import gradients, patches, session
from dt_runtime._accelerate.optimizer import PreparedOptimizer

# Within a folder of save_state: the engine's checkpoint.
ENGINE_STATE = "dt"

_NOT_NEEDED = {
    **dict.fromkeys(
        ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin"),
        "dt shards and offloads, as dt_launch's --zero_stage and offload flags say",
    ),
    **dict.fromkeys(("dynamo_backend", "dynamo_plugin"), "dt compiles nothing at run time"),
}
_REFUSED = ("megatron_lm_plugin", "torch_tp_plugin", "parallelism_config")
_HANDLERS_NOT_NEEDED = {
    DistributedDataParallelKwargs: "dt finds unused parameters and sizes its buckets by itself",
    GradScalerKwargs: "dt keeps the loss scale, with torch's default settings",
    InitProcessGroupKwargs: "dt connects the ranks, and waits as long as --stall_timeout says",
}


class Replica(torch.nn.parallel.DistributedDataParallel):
    """What a script expects back from `prepare` on several ranks. It only passes calls on."""

    def __init__(self, module: torch.nn.Module) -> None:
        torch.nn.Module.__init__(self)
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        yield

    train = torch.nn.Module.train
    __getstate__ = torch.nn.Module.__getstate__
    __setstate__ = torch.nn.Module.__setstate__


def _start(settings: dict[str, Any]) -> session.Session:
    """Starts or reconfigures the engine, and leaves in `settings` what accelerate is to see."""
    if refused := [name for name in _REFUSED if settings.get(name) is not None]:
        raise _C.InputError(f"dt has no {refused[0]}. Leave it out: --zero_stage 3 shares a model out among the ranks.")
    launched = _C.Config.from_environment()
    # As in accelerate, the launcher's number of steps beats the script's.
    if launched.gradient_accumulation_steps > 1 and settings.get("gradient_accumulation_plugin") is None:
        settings["gradient_accumulation_steps"] = launched.gradient_accumulation_steps
    plugin = settings.get("gradient_accumulation_plugin")
    precision = settings.pop("mixed_precision", None)
    config = _C.Config.from_environment(
        mixed_precision=precision,
        gradient_accumulation_steps=plugin.num_steps if plugin else settings.get("gradient_accumulation_steps"),
        device="cpu" if settings.pop("cpu", False) else None,
    )
    running = session.start(config)
    now = running.engine.config
    other_precision = precision is not None and now.mixed_precision != config.mixed_precision
    if running.placement.optimizers:
        if other_precision:
            raise _C.InputError(f"training has begun with mixed_precision {now.mixed_precision}. Keep to that.")
    elif (
        other_precision
        or now.gradient_accumulation_steps < config.gradient_accumulation_steps
        or config.device not in ("auto", now.device)
    ):
        running.reconfigure(config)

    for name, reason in _NOT_NEEDED.items():
        if settings.pop(name, None) not in (None, "no", "NO"):
            running.say_once(f"{name} is not needed: {reason}.")
    for handler in settings.get("kwargs_handlers") or ():
        if reason := _HANDLERS_NOT_NEEDED.get(type(handler), ""):
            running.say_once(f"{type(handler).__name__} is not needed: {reason}.")
    return running


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes accelerate's arguments. dt_launch's flags say where weights and optimizer state live.

    Once one exists, `model.to(accelerator.device)` gives a model to the engine instead of copying it to the device.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = dict(inspect.signature(super().__init__).bind(*args, **kwargs).arguments)
        self._session = _start(settings)
        patches.adapt_torch()
        patches.describe_ranks(self._session)
        super().__init__(**settings)
        # Told afterwards, so that accelerate makes no gradient scaler.
        self.state._mixed_precision = self.engine.config.mixed_precision
        self.native_amp = self.state._mixed_precision != "no"
        self._arriving: list[torch.nn.Module] = []

    @property
    def engine(self) -> _C.Engine:
        return self._session.engine

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        """Collective. Optimizers go first, so that their parameters are taken over once."""
        self._arriving = [each for each in args if isinstance(each, torch.nn.Module)]
        try:
            items = [self.prepare_optimizer(each) if isinstance(each, torch.optim.Optimizer) else each for each in args]
        finally:
            self._arriving = []
        return super().prepare(*items, device_placement=device_placement)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        known = (each for each in self._optimizers if optimizer is each or optimizer is each.optimizer)
        prepared = optimizer if isinstance(optimizer, PreparedOptimizer) else next(known, None)
        if prepared is None:
            models = [self.unwrap_model(model) for model in self._models + self._arriving]
            prepared = PreparedOptimizer(optimizer, self._session, models, patches.headroom.after_step)
        if prepared not in self._optimizers:
            self._optimizers.append(prepared)
        return prepared

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        engine = self._session.meet()
        inner = model.module if isinstance(model, Replica) else model
        if self.device_placement if device_placement is None else device_placement:
            self._session.placement.adopt(inner, together=True)
            inner.to(self.device)
        for buffer in inner.buffers() if engine.world_size > 1 else ():
            buffer.detach().copy_(engine.all_gather(buffer.cpu())[0])
        super().prepare_model(inner, device_placement=False, evaluation_mode=True)
        inner._is_accelerate_prepared = True
        replicated = engine.world_size > 1 and not evaluation_mode and any(p.requires_grad for p in inner.parameters())
        return Replica(inner) if replicated and inner is model else model

    def _plain_parameters(self) -> list[torch.Tensor]:
        """Those whose gradients go to `.grad`."""
        everything = [p for each in self._models + self._optimizers for p in each.parameters() if p.requires_grad]
        return list({id(p): p for p in everything if not self._session.placement.optimizer_of(p)}.values())

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Collective. Takes the options of Tensor.backward."""
        plain = self._plain_parameters()
        options = {name: value for name, value in kwargs.items() if value is not None and value is not False}
        gradients.backward(self._session, loss / self.gradient_accumulation_steps, plain, options)
        if self.sync_gradients:
            gradients.average(self.engine, plain)
        self._session.placement.free_orphans(together=False)

    def unscale_gradients(self, optimizer: object = None) -> None:
        """No gradient that a script can see is scaled."""

    def clip_grad_norm_(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> Any:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def join_uneven_inputs(self, joinables: object, even_batches: bool | None = None) -> Any:
        if self.num_processes > 1:
            raise _C.InputError("under dt all ranks take the same number of steps. Leave even_batches on.")
        return contextlib.nullcontext()

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """Paged weights all have one address, so accelerate would take them for tied."""
        if safe_serialization and isinstance(obj, dict):
            obj = type(obj)((name, value.cpu() if _C.is_paged(value) else value) for name, value in obj.items())
        super().save(obj, f, safe_serialization)

    def save_state(self, output_dir: str | None = None, safe_serialization: bool = True, **kwargs: Any) -> Path:
        """The main process may call it alone: the others write their shares at their next collective call."""
        for optimizer in self._optimizers:
            optimizer.saving_state = True
        try:
            folder = Path(super().save_state(output_dir, safe_serialization, **kwargs))
        finally:
            for optimizer in self._optimizers:
                optimizer.saving_state = False
        if self._session.placement.optimizers:
            self._session.save(folder / ENGINE_STATE)
        return folder

    def load_state(
        self, input_dir: str | None = None, load_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """Collective. The engine's checkpoint is checked before anything changes."""
        engine = self._session.meet()
        found: list[_C.Checkpoint] = []

        def check(_models: object, folder: str) -> None:
            state = Path(folder, ENGINE_STATE)
            if engine.all_reduce([state.exists()], "max")[0]:
                found.append(_C.Checkpoint.open(state, engine))
            elif any(optimizer.is_fused for optimizer in self._optimizers):
                raise _C.InputError(
                    f"{state} is missing: the save was cut short, or was not made under dt. Resume from an earlier "
                    "folder, or load the weights alone."
                )

        with self.register_load_state_pre_hook(check) as handle:
            self._load_model_state_pre_hook.move_to_end(handle.id, last=False)
            super().load_state(input_dir, load_kwargs, **(kwargs | {"map_location": "cpu"}))
        for checkpoint in found:
            checkpoint.restore(self._session.meet())
        self._session.placement.updates += 1
