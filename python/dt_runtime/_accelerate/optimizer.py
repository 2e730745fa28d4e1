"""A script's optimizer, as `prepare` returns it."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from accelerate.optimizer import AcceleratedOptimizer

from dt_runtime import _C
from dt_runtime._accelerate import gradients
from dt_runtime._accelerate.placement import is_manageable
from dt_runtime._accelerate.session import Session


def _is_bitsandbytes_adam(optimizer: torch.optim.Optimizer) -> bool:
    kind = type(optimizer)
    return kind.__module__.startswith("bitsandbytes.") and bool(re.fullmatch(r"(Paged)?AdamW?(\d+bit)?", kind.__name__))


def _obstacle(optimizer: torch.optim.Optimizer) -> str | None:
    """Why dt's fused AdamW would not do the same."""
    name = type(optimizer).__name__
    if _is_bitsandbytes_adam(optimizer):
        settings = vars(vars(optimizer)["args"])
        if settings.get("percentile_clipping", 100) != 100 or settings.get("max_unorm") or settings.get("skip_zeros"):
            return f"{name} has percentile_clipping, max_unorm or skip_zeros"
    elif type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        return f"{name} is not Adam or AdamW"
    for group in optimizer.param_groups:
        for option in ("amsgrad", "maximize", "differentiable"):
            if group.get(option):
                return f"{name} has {option}"
        if type(optimizer) is torch.optim.Adam and group["weight_decay"] and not group.get("decoupled_weight_decay"):
            return "Adam's weight_decay is a term of the gradient, unlike AdamW's"
    return f"{name} already has state" if any(optimizer.state.values()) else None


def _state_type(optimizer: torch.optim.Optimizer) -> Literal["fp32", "8bit"]:
    return "8bit" if _is_bitsandbytes_adam(optimizer) and vars(optimizer)["args"].optim_bits == 8 else "fp32"


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """The engine steps what it can. The script's own optimizer steps whatever has a `.grad`.

    That is everything, where it is of another kind. The engine then trains one number in its place, so that it still
    keeps the loss scale, and learns how much of the device a step leaves.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        session: Session,
        models: Sequence[torch.nn.Module],
        after_step: Callable[[], None],
    ) -> None:
        super().__init__(optimizer, device_placement=False)
        self._session = session
        self._after_step = after_step
        self._groups: list[int] = []
        """The script's groups that are the engine's."""
        self.saving_state = False
        obstacle = _obstacle(optimizer)
        trained = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        known = {id(p) for model in models for p in model.parameters()}
        if session.meet().world_size > 1 and not known.issuperset(map(id, trained)):
            session.say_once("an optimizer has parameters of no model prepared so far. All ranks share those too.")
        if obstacle is None and any(map(is_manageable, trained)):
            self._fused = self._fuse(models)
            self._probe = next(filter(is_manageable, trained))
            return
        if obstacle:
            session.say_once(
                f"{obstacle}, so it runs as it is, with its parameters and state on the device. "
                "Frozen weights still page."
            )
        session.placement.keep_resident(trained, together=True)
        for parameter in trained if session.engine.world_size > 1 else ():
            parameter.data.copy_(session.engine.all_gather(parameter.data.cpu())[0])
        self._probe = torch.nn.Parameter(torch.zeros(1, device="cpu"))
        self._fused = session.placement.train([{"probe": self._probe}], [_C.ParameterGroup([self._probe], _C.AdamW())])

    def _fuse(self, models: Sequence[torch.nn.Module]) -> _C.Optimizer:
        names = {id(p): (index, name) for index, model in enumerate(models) for name, p in model.named_parameters()}
        # The engine clips by its models, so it gets one for each part that a script might clip alone.
        parts: dict[tuple[int | None, int, torch.dtype], dict[str, torch.Tensor]] = {}
        groups = []
        for number, group in enumerate(self.optimizer.param_groups):
            members = list({id(p): p for p in group["params"] if p.requires_grad and is_manageable(p)}.values())
            for index, parameter in enumerate(members):
                model, name = names.get(id(parameter), (None, str(index)))
                parts.setdefault((model, number, parameter.dtype), {})[name] = parameter
            if members:
                self._groups.append(number)
                groups.append(_C.ParameterGroup(members, self._settings(group)))
        return self._session.placement.train(list(parts.values()), groups)

    def _settings(self, group: dict[str, Any]) -> _C.AdamW:
        beta1, beta2 = map(float, group["betas"])
        lr, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
        return _C.AdamW(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay, state=_state_type(self.optimizer))

    @property
    def is_fused(self) -> bool:
        return bool(self._groups) and self._is_alive

    @property
    def _is_alive(self) -> bool:
        return self._fused in self._session.placement.optimizers

    def parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        if not self._is_alive:
            raise _C.InputError(
                "this optimizer has ended, since a later one was prepared with some of its parameters. "
                "Give each parameter to one optimizer at a time."
            )
        loss = None
        if closure is not None and self._groups:
            with torch.enable_grad():
                loss, closure = closure(), None
        engine = self._session.meet()
        finite = gradients.are_finite(self.parameters())
        if finite and (closure or any(parameter.grad is not None for parameter in self.parameters())):
            self.optimizer._dt_stepping = True
            try:
                loss = self.optimizer.step(closure) if closure else self.optimizer.step() or loss
            finally:
                del self.optimizer._dt_stepping
        self.optimizer._opt_called = True  # Or schedulers warn that they step first.
        if not (finite and self._groups):
            with torch.enable_grad():
                engine.backward(self._probe.sum() * (0 if finite else math.nan))
        for index, number in enumerate(self._groups):
            self._fused.set_options(self._settings(self.param_groups[number]), index)
        result = self._session.placement.step(self._fused)
        self._is_overflow = result is not None and result.skipped
        self._after_step()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        if self.gradient_state.sync_gradients:
            self._session.placement.zero_grad([self._probe, *self.parameters()] if self._is_alive else [])

    def state_dict(self) -> Any:
        if self.is_fused and not self.saving_state:
            self._session.say_once("optimizer.state_dict() lacks AdamW's moments. accelerator.save_state saves them.")
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.is_fused:
            parameters = self.parameters()
            if any(self._session.placement.optimizer_of(parameters[index]) for index in state_dict["state"]):
                raise _C.InputError(
                    "this optimizer state was not saved under dt, whose fused AdamW cannot take it. Load it before "
                    "accelerator.prepare, and the optimizer runs as it is; or load the weights alone."
                )
        super().load_state_dict(state_dict)
