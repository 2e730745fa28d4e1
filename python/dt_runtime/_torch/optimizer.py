"""A script's optimizer, once the engine has its parameters."""

import contextlib
import functools
import gc
import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch

from dt_runtime import _C
from dt_runtime._torch import gradients, state
from dt_runtime._torch.parts import is_trainable
from dt_runtime._torch.placement import Unit
from dt_runtime._torch.session import Session

Closure = Callable[[], Any]
Step = Callable[[Closure | None], Any]
"""An optimizer's own step, with all arguments but the closure."""

_EXTERNAL = _C.AdamW(rule="external")


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_bitsandbytes_adam(optimizer: torch.optim.Optimizer) -> bool:
    kind = type(optimizer)
    return kind.__module__.startswith("bitsandbytes.") and bool(re.fullmatch(r"(Paged)?AdamW?(\d+bit)?", kind.__name__))


def _state_type(optimizer: torch.optim.Optimizer) -> Literal["fp32", "8bit"]:
    return "8bit" if _is_bitsandbytes_adam(optimizer) and vars(optimizer)["args"].optim_bits == 8 else "fp32"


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
        if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
            return "Adam's weight_decay is a term of the gradient, unlike AdamW's"
    return None


@contextlib.contextmanager
def _groups_changed(
    optimizer: torch.optim.Optimizer, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> Iterator[None]:
    """Lays what `change` returns over each group for the while."""
    changes = [(group, change(group)) for group in optimizer.param_groups]
    before = [(group, {key: group[key] for key in changed}) for group, changed in changes]
    for group, changed in changes:
        group.update(changed)
    try:
        yield
    finally:
        for group, values in before:
            group.update(values)


def _one_at_a_time(group: dict[str, Any]) -> dict[str, Any]:
    """An operator on a list would page every tensor once for each operator, and not once for the step."""
    return {key: False for key in ("foreach", "fused", "capturable") if key in group}


def _load_either_format(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """bitsandbytes would round the scales of dt's 8-bit state to the parameters' type."""
    is_dts = any("exp_avg" in entry for entry in saved["state"].values())
    (torch.optim.Optimizer if is_dts else type(optimizer)).load_state_dict(optimizer, saved)


class ManagedOptimizer:
    """Steps a script's optimizer on paged weights, gradients and state.

    Where dt's fused AdamW does the same, the engine steps. Otherwise the optimizer's own code runs, on all ranks in
    lockstep. That is decided at each step, since a script may change the groups and the state as it likes.
    """

    def __init__(self, session: Session, optimizer: torch.optim.Optimizer) -> None:
        self._session = session
        self._placement = session.placement
        self._optimizer = weakref.ref(optimizer)
        self._fusable = _obstacle(optimizer) is None and self._has_fusable_state()
        # Such an optimizer runs on ordinary tensors. The engine trains one number in its place, so that it still keeps
        # the loss scale, and learns how much of the device a step leaves.
        self._resident = not self._fusable and (
            session.engine.config.offload_optimizer_device == "none" or isinstance(optimizer, torch.optim.SparseAdam)
        )
        self._probe = torch.nn.Parameter(torch.zeros(1, device="cpu"))
        self.skipped = False
        """The last step changed nothing, since a gradient was not finite."""
        vars(optimizer)["_step_supports_amp_scaling"] = False  # A GradScaler must then unscale the gradients itself.
        optimizer.register_load_state_dict_post_hook(lambda _: self._take_in_state(), prepend=True)
        if self._fusable and _is_bitsandbytes_adam(optimizer):
            vars(optimizer)["load_state_dict"] = functools.partial(_load_either_format, optimizer)

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def units(self) -> list[Unit]:
        return [unit for unit in self._placement.trained_units if unit.owner() is self.optimizer]

    @property
    def is_fused(self) -> bool:
        return any(unit.fused for unit in self.units)

    def take_over(self, models: Sequence[torch.nn.Module] = (), *, anywhere: bool = False) -> None:
        """Collective. Gives the engine the parameters, also from other optimizers, and from `anywhere` if so asked."""
        optimizer, name = self.optimizer, type(self.optimizer).__name__
        if self._resident:
            self._session.say_once(f"{name} runs as it is, with its parameters and state on the device.")
        elif not self._fusable:
            why = _obstacle(optimizer) or f"{name} has state of its own"
            self._session.say_once(f"{why}, so its own code runs, on paged tensors. Fused AdamW is faster.")
            if self._session.engine.config.offload_optimizer_device == "nvme":
                self._session.say_once(f"only AdamW's state goes to a disk. {name}'s stays in host memory.")
        trained = [p for p in parameters_of(optimizer) if p.requires_grad]
        # An optimizer that runs its own code can do so on another's parameters, and leaves them where they are.
        gc.collect()  # The ranks must agree on which optimizers still exist.
        others = {unit for unit in self._placement.trained_units if unit.owner() and not self._fusable}
        wanted = [p for p in trained if self._resident or self._placement.trained_unit_of(p) not in others]
        self._train([p for p in wanted if anywhere or self._placement.is_device(p.device)], models)

    def catch_up(self, *, mid_graph: bool) -> None:
        """Collective if there is anything to do. Follows parameters that were thawed, added, moved or converted.

        `mid_graph` means that a graph may be waiting for backward, in which case those that it uses must stay.
        """
        placement = self._placement
        strays = [p for p in parameters_of(self.optimizer) if p.requires_grad and placement.is_stray(p)]
        strays = [p for p in strays if not placement.bring_back(p)]
        if strays and not (mid_graph and self._session.is_in_use(strays)):
            self._train(strays, ())

    def _train(self, parameters: list[torch.Tensor], models: Sequence[torch.nn.Module]) -> None:
        optimizer, placement, engine = self.optimizer, self._placement, self._session.meet()
        if self._resident:
            placement.keep_resident(parameters, together=True)
        elif any(map(is_trainable, parameters)):
            # A unit goes as a whole, so what else of this optimizer's it held comes along.
            own = [p for unit in self.units for p in unit.parameters if placement.trained_unit_of(p) is unit]
            placement.take_back(parameters)
            taken = {id(p) for p in parameters + own if is_trainable(p) and not placement.trained_unit_of(p)}
            self._prepare(taken, models)
        ordinary = [p for p in parameters if not _C.is_paged(p)]
        for parameter in ordinary if engine.world_size > 1 else ():
            parameter.data.copy_(engine.all_gather(parameter.data.cpu())[0])
        state.move_to_parameters(optimizer, ordinary)
        if not self.units:
            placement.train([{"probe": self._probe}], [_C.ParameterGroup([self._probe], _EXTERNAL)], optimizer, False)
        self._take_in_state()

    def _prepare(self, taken: set[int], models: Sequence[torch.nn.Module]) -> None:
        names = {id(p): (index, name) for index, model in enumerate(models) for name, p in model.named_parameters()}
        # The engine clips whole models at no cost, so it gets one for each part that a script might clip alone.
        parts: dict[tuple[int | None, int, torch.dtype], dict[str, torch.Tensor]] = {}
        groups = []
        fused = self._fusable and _obstacle(self.optimizer) is None
        for number, group in enumerate(self.optimizer.param_groups):
            members = list({id(p): p for p in group["params"] if id(p) in taken}.values())
            for index, parameter in enumerate(members):
                model, name = names.get(id(parameter), (None, str(index)))
                parts.setdefault((model, number, parameter.dtype), {})[name] = parameter
            if members:
                groups.append(_C.ParameterGroup(members, self._settings(group) if fused else _EXTERNAL))
        self._placement.train(list(parts.values()), groups, self.optimizer, fused)

    def _settings(self, group: dict[str, Any]) -> _C.AdamW:
        beta1, beta2 = map(float, group["betas"])
        lr, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
        return _C.AdamW(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay, state=_state_type(self.optimizer))

    def _has_fusable_state(self) -> bool:
        kind = _state_type(self.optimizer)
        return all(state.fits_engine(entry, parameter, kind) for parameter, entry in self.optimizer.state.items())

    def _fused_parameters(self) -> Iterator[tuple[Unit, torch.Tensor, state.Entry]]:
        entries = self.optimizer.state
        for unit in self.units:
            for parameter in unit.parameters if unit.fused else ():
                if self._placement.trained_unit_of(parameter) is unit:
                    yield unit, parameter, entries.get(parameter, {})

    def _update_engine_state(self) -> bool:
        """Collective if the script has changed the state. Returns whether the engine's AdamW can go on from it."""
        stale = [
            (unit, p, entry) for unit, p, entry in self._fused_parameters() if not state.is_current(entry, unit, p)
        ]
        if not all(state.fits_engine(entry, p, _state_type(self.optimizer)) for _, p, entry in stale):
            return False
        with self._session.lockstep() if stale else contextlib.nullcontext(), torch.no_grad():
            for unit, parameter, entry in stale:
                state.take_in(entry, unit, parameter)
        return True

    def _take_in_state(self) -> None:
        """Collective. Moves state that was loaded, or made before the engine had the parameters, to its home."""
        if any(self.optimizer.state.values()):
            self._update_engine_state()
            with self._session.lockstep():
                state.page_out(self._session, self.optimizer, arriving=True)

    def show_restored_state(self) -> None:
        """Makes `optimizer.state` say what the engine has restored from a checkpoint."""
        for unit, parameter, _ in list(self._fused_parameters()):
            unit.state.pop(id(parameter), None)
            self.optimizer.state.pop(parameter, None)
            if steps := _C._steps_of(unit.sharded, parameter):
                state.show(self.optimizer.state[parameter], unit, parameter, steps)

    def step(self, own_step: Step, closure: Closure | None) -> Any:
        """Collective."""
        self.catch_up(mid_graph=False)
        fused = self.is_fused and _obstacle(self.optimizer) is None
        loss = None
        if fused and closure is not None:
            with torch.enable_grad():
                loss = closure()
            closure = lambda: loss  # noqa: E731
        if fused and self._update_engine_state():
            self._step_fused(own_step)
        elif any("exp_avg_scale" in entry for _, _, entry in self._fused_parameters()):
            raise _C.InputError(
                f"{_obstacle(self.optimizer) or 'a part of the state was removed'}, but its own code cannot go on from "
                "dt's 8-bit state. Set the optimizer up before its first step, or clear its state."
            )
        elif closure is not None and not fused:  # The gradients come only while its own code runs.
            loss = self._run_own_code(own_step, closure)
            self._step_engine({})
            self.skipped = False
        else:
            self._step_engine({})
            loss = loss if self.skipped else self._run_own_code(own_step, closure)
        if self.skipped and self._session.engine.config.mixed_precision != "fp16":
            self._session.say_once(
                "a step was skipped, since its gradient was not finite. PyTorch would have taken it."
            )
        self._placement.updates += 1
        return loss

    def _step_fused(self, own_step: Step) -> None:
        optimizer = self.optimizer
        plans: dict[Unit, tuple[list[_C.AdamW], list[tuple[torch.Tensor, int, int]]]] = {
            unit: ([], []) for unit in self.units if unit.fused
        }
        others = set()
        for group in optimizer.param_groups:
            numbers: dict[Unit, int] = {}
            for parameter in group["params"]:
                unit = self._placement.trained_unit_of(parameter)
                if unit is None or unit not in plans:
                    others.add(id(parameter))
                    continue
                settings, stepping = plans[unit]
                if unit not in numbers:
                    numbers[unit] = len(settings)
                    settings.append(self._settings(group))
                entry = optimizer.state.get(parameter)
                stepping.append((parameter, numbers[unit], int(entry["step"]) if entry else 0))
        self._step_engine(plans)
        if self.skipped:
            return
        counts = []
        for unit, (_, stepping) in plans.items():
            for parameter, _, steps in stepping:
                if parameter.grad is not None:
                    entry = optimizer.state[parameter]
                    if not entry:
                        state.show(entry, unit, parameter, steps)
                    entry["step"] = torch.as_tensor(entry["step"])
                    counts.append(entry["step"])
        if counts:
            torch._foreach_add_(counts, 1)
        if others and any(p.grad is not None for p in parameters_of(optimizer) if id(p) in others):
            with _groups_changed(optimizer, lambda group: {"params": [p for p in group["params"] if id(p) in others]}):
                self._run_own_code(own_step, None)

    def _step_engine(self, plans: dict[Unit, tuple[list[_C.AdamW], list[tuple[torch.Tensor, int, int]]]]) -> None:
        """Takes the engine's part in a step, and finds whether all of the optimizer's gradients are finite."""
        placement, units = self._placement, self.units
        parameters = parameters_of(self.optimizer)
        homes = {placement.trained_unit_of(parameter) for parameter in parameters}
        finite = None not in homes or gradients.are_finite(p for p in parameters if not placement.trained_unit_of(p))
        if len(units) > 1 or not homes <= {None, *units}:  # No unit may step unless all can.
            whole = [p for unit in placement.trained_units if unit in homes for p in unit.parameters]
            finite = math.isfinite(self._session.meet().clip_grad_norm(whole, math.inf)) and finite
        self.skipped = not finite
        for unit in units:
            first = next((p for p in unit.parameters if placement.trained_unit_of(p) is unit), None)
            if first is None:
                continue
            if not finite:  # The engine then skips the step, and lowers the loss scale.
                kept, first.grad = first.grad, torch.full_like(first, math.nan)
            self._session.meet()
            self.skipped |= _C._step(unit.sharded, *plans.get(unit, ([], []))).skipped
            if not finite:
                first.grad = kept

    def _run_own_code(self, own_step: Step, closure: Closure | None) -> Any:
        optimizer, session = self.optimizer, self._session
        if self._resident:
            return own_step(closure)
        gradients.share_assigned(session, filter(self._placement.trained_unit_of, parameters_of(optimizer)))
        with session.lockstep(), _groups_changed(optimizer, _one_at_a_time):
            result = own_step(closure and functools.partial(session.out_of_lockstep, closure))
            state.page_out(session, optimizer, arriving=False)
        return result
