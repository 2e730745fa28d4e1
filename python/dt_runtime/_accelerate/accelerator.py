"""accelerate's Accelerator, on dt's engine."""

import contextlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.utils import (
    SCALER_NAME,
    DistributedDataParallelKwargs,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    patch_environment,
)

from dt_runtime import _C
from dt_runtime._accelerate import state
from dt_runtime._accelerate.optimizer import PreparedOptimizer
from dt_runtime._torch import gradients, module_patches, session, training_patches
from dt_runtime._torch.distributed import Replica, replicate

# Within a folder of save_state: the engine's checkpoint.
ENGINE_STATE = "dt"

_NOT_NEEDED = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin")
_REFUSED = ("megatron_lm_plugin", "torch_tp_plugin", "parallelism_config")
_HANDLERS_NOT_NEEDED = {
    DistributedDataParallelKwargs: "dt finds unused parameters and sizes its buckets by itself",
    GradScalerKwargs: "dt keeps the loss scale, with torch's default settings",
    InitProcessGroupKwargs: "dt connects the ranks, and waits as long as --stall_timeout says",
}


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
    if running.placement.trained_units:
        if other_precision:
            raise _C.InputError(f"training has begun with mixed_precision {now.mixed_precision}. Keep to that.")
    elif (
        other_precision
        or now.gradient_accumulation_steps < config.gradient_accumulation_steps
        or config.device not in ("auto", now.device)
    ):
        running.reconfigure(config)

    for name in _NOT_NEEDED:
        if settings.pop(name, None) is not None:
            running.say_once(
                f"{name} is not needed: dt shards and offloads, as dt_launch's --zero_stage and offload flags say."
            )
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
        session.script.has_accelerator = True
        module_patches.install()
        state.describe_ranks(self._session)
        with patch_environment(ACCELERATE_MIXED_PRECISION="no"):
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
            known_ids = {id(parameter) for model in models for parameter in model.parameters()}
            trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
            if self.num_processes > 1 and not known_ids.issuperset(map(id, trained)):
                self._session.say_once(
                    "an optimizer has parameters of no model prepared so far. All ranks share those too."
                )
            prepared = PreparedOptimizer(training_patches.manage(optimizer, models, anywhere=True))
        if prepared not in self._optimizers:
            self._optimizers.append(prepared)
        return prepared

    def prepare_model(
        self, model: torch.nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        inner = model.module if isinstance(model, Replica) else model
        replicate(self._session, inner, paged=self.device_placement if device_placement is None else device_placement)
        compiled = super().prepare_model(inner, device_placement=False, evaluation_mode=True)
        inner._is_accelerate_prepared = True
        if inner is not model:
            return model
        replicated = self.num_processes > 1 and not evaluation_mode and any(p.requires_grad for p in inner.parameters())
        shares_buffers = self.ddp_handler is None or self.ddp_handler.broadcast_buffers
        return Replica(compiled, _replicated=True, broadcast_buffers=shares_buffers) if replicated else compiled

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Collective. Takes the options of Tensor.backward. No `.grad` of what is prepared shows the loss scale."""
        running = self._session
        training_patches.check_hooks(running)
        scale = self.engine.loss_scale if running.placement.trained_units else 1
        ordinary = training_patches.ordinary_parameters(running) if scale != 1 or self.num_processes > 1 else []
        root = loss / self.gradient_accumulation_steps
        root = root if scale == 1 else root.float() * scale
        for gradient in gradients.present(ordinary) if scale != 1 else ():
            gradient.mul_(scale)
        gradients.backward(
            running,
            [root],
            lambda: root.backward(**kwargs),
            create_graph=kwargs.get("create_graph", False),
            scale=scale,
            complete=self.sync_gradients,
        )
        for gradient in gradients.present(ordinary) if scale != 1 else ():
            gradient.div_(scale)
        if self.sync_gradients:
            gradients.average(running, ordinary)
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
        folder = Path(super().save_state(output_dir, safe_serialization, **kwargs))
        if self.mixed_precision == "fp16":  # Plain accelerate would look for it.
            self.save(torch.amp.GradScaler("cpu", init_scale=self.engine.loss_scale).state_dict(), folder / SCALER_NAME)
        if self._session.placement.trained_units:
            self._session.save(folder / ENGINE_STATE)
        return folder

    def load_state(
        self, input_dir: str | None = None, load_kwargs: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """Collective. Takes a folder of dt's or of plain accelerate's. The engine's checkpoint is checked first."""
        engine = self._session.meet()
        found: list[_C.Checkpoint] = []

        def check(_models: object, folder: str) -> None:
            if engine.all_reduce([Path(folder, ENGINE_STATE).exists()], "max")[0]:
                found.append(_C.Checkpoint.open(Path(folder, ENGINE_STATE), engine))
            elif self.mixed_precision == "fp16" and Path(folder, SCALER_NAME).exists():
                _C._set_loss_scale(engine, torch.load(Path(folder, SCALER_NAME))["scale"])

        with self.register_load_state_pre_hook(check) as handle:
            self._load_model_state_pre_hook.move_to_end(handle.id, last=False)
            super().load_state(input_dir, load_kwargs, **(kwargs | {"map_location": "cpu"}))
        self._restore_engine(found[0] if found else None)
        self._session.placement.updates += 1

    def _restore_engine(self, checkpoint: _C.Checkpoint | None) -> None:
        """The engine's checkpoint adds fp32 masters and the loss scale. In older folders it alone has the moments."""
        fused = [each.managed for each in self._optimizers if each.managed.is_fused]
        lacks_moments = bool(fused) and not any(managed.optimizer.state for managed in fused)
        if checkpoint is None:
            if lacks_moments:
                raise _C.InputError(
                    f"this folder has no optimizer state, and no {ENGINE_STATE} folder: the save was cut short, or "
                    "came before the first step. Resume from another, or load the weights alone."
                )
            return
        try:
            checkpoint.restore(self._session.meet())
        except _C.InputError:
            if lacks_moments:
                raise
            self._session.say_once(
                "parameters were thawed, moved or regrouped in the run that saved this state, so it resumes from "
                "accelerate's own files, without fp32 masters."
            )
            return
        for managed in training_patches.managed_optimizers():
            managed.show_restored_state()
