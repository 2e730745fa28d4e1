"""Sends backward, optimizers' steps and clipping through the engine, so that a training loop needs no change."""

import collections
import functools
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.utils.weak

from dt_runtime import _C
from dt_runtime._torch import gradients, session, state
from dt_runtime._torch.optimizer import ManagedOptimizer, parameters_of
from dt_runtime._torch.wrapping import Function, wrap

_managed = weakref.WeakKeyDictionary[torch.optim.Optimizer, ManagedOptimizer]()
_unclaimed = weakref.WeakKeyDictionary[torch.optim.Optimizer, None]()
"""The optimizers that the script has made and dt has not taken over, in the order of their making."""
_stepping: set[int] = set()
_HOOKS = [
    f"_optimizer_{call}_{when}_hooks" for call in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")
]
_with_late_hooks = torch.utils.weak.WeakIdKeyDictionary()


def manage(
    optimizer: torch.optim.Optimizer, models: Sequence[torch.nn.Module] = (), *, anywhere: bool = False
) -> ManagedOptimizer:
    """Collective. Takes the optimizer over, unless that has happened."""
    if optimizer not in _managed:
        _adapt_step(optimizer)
        _unclaimed.pop(optimizer, None)
        _managed[optimizer] = ManagedOptimizer(session.start(), optimizer)
        _managed[optimizer].take_over(models, anywhere=anywhere)
    return _managed[optimizer]


def managed_optimizers() -> list[ManagedOptimizer]:
    return list(_managed.values())


def _can_take(optimizer: torch.optim.Optimizer) -> bool:
    """A loop without an Accelerator gives dt each optimizer that trains something on the engine's device."""
    if not session.takes_plain_loops():
        return False
    running = session.start()
    trains = any(p.requires_grad and running.placement.is_device(p.device) for p in parameters_of(optimizer))
    return trains and not _is_each_ranks_own(running, optimizer)


def _is_each_ranks_own(running: session.Session, optimizer: torch.optim.Optimizer) -> bool:
    """A script that wraps models in DistributedDataParallel has said which parameters its ranks share."""
    if running.engine.world_size == 1 or not running.models:
        return False
    shared = {id(parameter) for model in running.models for parameter in model.parameters()}
    return shared.isdisjoint(map(id, parameters_of(optimizer)))


def _take_plain(optimizer: torch.optim.Optimizer) -> ManagedOptimizer:
    running, launched = session.start(), _C.Config.from_environment()
    if launched.mixed_precision != "no" or launched.gradient_accumulation_steps > 1:
        running.say_once(
            "--mixed_precision and --gradient_accumulation_steps are passed on to accelerate. This script has no "
            "Accelerator, so it does its own autocast and accumulation."
        )
    shared = {id(parameter) for model in running.models for parameter in model.parameters()}
    if running.engine.world_size > 1 and shared and not shared.issuperset(map(id, parameters_of(optimizer))):
        running.say_once("an optimizer also has parameters outside DistributedDataParallel. All ranks share those too.")
    return manage(optimizer)


def _before_forward() -> bool:
    """The last moment at which the engine can take parameters over without a graph that holds their old data."""
    running = session.current()
    if not torch.is_grad_enabled() or (running is not None and running.is_busy):
        return False
    for optimizer in list(_unclaimed):  # One that is not taken now has another chance at its first step.
        if _can_take(optimizer) and not session.start().is_in_use(parameters_of(optimizer)):
            _take_plain(optimizer)
    for managed in managed_optimizers() if running else ():
        managed.catch_up(mid_graph=True)
    return True


def _step(own_step: Function, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Runs between the optimizer's hooks, in the place of its own step."""
    if id(optimizer) in _stepping:  # A subclass calls its base.
        return own_step(optimizer, *args, **kwargs)
    running = session.current()
    if running is not None and running.in_lockstep:  # One optimizer's step calls another's.
        return running.out_of_lockstep(lambda: _step(own_step, optimizer, *args, **kwargs))
    managed = _managed.get(optimizer)
    if running is not None and running.in_backward and (managed or session.takes_plain_loops()):
        raise _C.InputError(
            "an optimizer cannot step while backward is running, as from a hook. Step it after backward: dt takes each "
            "gradient off the device as soon as it exists."
        )
    if managed is None and _can_take(optimizer):
        managed = _take_plain(optimizer)
    elif managed is None and running and any(map(running.placement.trained_unit_of, parameters_of(optimizer))):
        managed = manage(optimizer)
    if managed is None:
        _leave_alone(optimizer)
        return own_step(optimizer, *args, **kwargs)

    if running is not None and running.has_local_gradients:
        gradients.explain_no_sync(running)
    takes_closure = "closure" in kwargs or (bool(args) and (args[0] is None or callable(args[0])))
    closure = kwargs.pop("closure") if "closure" in kwargs else args[0] if takes_closure else None
    rest = args[1:] if takes_closure else args

    def call(given: Any) -> Any:
        return own_step(optimizer, *((given, *rest) if takes_closure else rest), **kwargs)

    _stepping.add(id(optimizer))
    try:
        result = managed.step(call, closure)
    finally:
        _stepping.discard(id(optimizer))
        vars(optimizer)["_opt_called"] = True  # Without it a scheduler warns that it steps first.
    session.start().after_step()
    return result


def _leave_alone(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer that dt does not manage is about to step whatever has a `.grad`."""
    running, name = session.current(), type(optimizer).__name__
    paged = [p for p in parameters_of(optimizer) if p.grad is not None and running and running.placement.has(p)]
    if running and paged:
        why = "was not given to accelerator.prepare" if session.script.has_accelerator else "is this rank's own"
        running.say_once(f"{name} {why}, so its parameters and state stay on the device.")
        running.placement.keep_resident(paged, together=False)
        state.move_to_parameters(optimizer, paged)
    elif session.was_asked_in_vain():
        if session.takes_plain_loops():
            device = session.start().engine.device
            why = f"none of {name}'s parameters is on {device}. Move the model there, or name another --device"
        else:
            why = f"the script has an Accelerator, and has not prepared {name}. Give it to accelerator.prepare"
        raise _C.InputError(f"dt_launch was given flags or ranks, but dt has taken nothing over: {why}.")


def _adapt_step(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer)
    if kind.__name__ == "ZeroRedundancyOptimizer":
        raise _C.InputError("dt shards every optimizer. Use the one that ZeroRedundancyOptimizer is given, as it is.")
    for hooks in _HOOKS:  # A wrapper such as Lookahead may have skipped torch's constructor.
        if not hasattr(optimizer, hooks):
            setattr(optimizer, hooks, collections.OrderedDict())
    if not hasattr(kind.step, "runs_under_dt"):
        has_hooks = hasattr(kind.step, "hooked")
        own_step = vars(kind.step)["__wrapped__"] if has_hooks else kind.step
        step: Function = functools.wraps(own_step)(lambda *args, **kwargs: _step(own_step, *args, **kwargs))
        if has_hooks:
            step = torch.optim.Optimizer.profile_hook_step(step)
            vars(step)["hooked"] = True
        vars(step)["runs_under_dt"] = True
        kind.step = step  # type: ignore[method-assign]
    # A scheduler that was made before dt was imported has bound the old step, to learn that it is called.
    bound = vars(optimizer).get("step")
    if hasattr(bound, "_wrapped_by_lr_sched") and not hasattr(bound, "runs_under_dt"):
        del optimizer.step
        vars(kind.step)["_wrapped_by_lr_sched"] = True


def _start_optimizer(original: Function, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _adapt_step(optimizer)
    if optimizer not in _managed:
        _unclaimed[optimizer] = None
        session.optimizers.add(optimizer)
        session.changes.note()


def _load_state_value(original: Function, parameter: torch.Tensor, value: torch.Tensor, *args: Any) -> Any:
    """Loaded state waits on the CPU, since all of it may not fit the device. The engine's own keeps its type."""
    running = session.current()
    if running is None or not running.placement.has(parameter):
        return original(parameter, value, *args)
    unit = running.placement.trained_unit_of(parameter)
    return value if unit and unit.fused else original(torch.empty(0, dtype=parameter.dtype, device="cpu"), value, *args)


def ordinary_parameters(running: session.Session) -> list[torch.Tensor]:
    """Those that the ranks train together, and whose gradients are ordinary tensors."""
    unclaimed = _unclaimed if session.takes_plain_loops() else ()
    optimizers = [*_managed, *(each for each in unclaimed if not _is_each_ranks_own(running, each))]
    everything: list[torch.Tensor] = [p for model in running.models for p in model.parameters()]
    everything += [p for optimizer in optimizers for p in parameters_of(optimizer)]
    return list({id(p): p for p in everything if p.requires_grad and not running.placement.trained_unit_of(p)}.values())


def check_hooks(running: session.Session) -> None:
    if any(
        p._post_accumulate_grad_hooks and p.grad is not None and running.placement.trained_unit_of(p)
        for p in _with_late_hooks
    ):
        raise _C.InputError(
            "a hook from register_post_accumulate_grad_hook would see only this backward's gradient, and not its sum "
            "with the one that the parameter has. Set the gradients to None first, or do that work after backward."
        )


def _register_late_hook(original: Function, tensor: torch.Tensor, hook: Function) -> Any:
    _with_late_hooks[tensor] = True
    return original(tensor, hook)


def _backward(original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """A backward is collective if it reaches a parameter that the ranks train together."""
    running = session.start() if _unclaimed and session.takes_plain_loops() else session.current()
    if running is None or running.in_backward:
        return original(tensors, *args, **kwargs)
    if running.in_lockstep:
        return running.out_of_lockstep(lambda: _backward(original, tensors, *args, **kwargs))
    roots = [each for each in (tensors if isinstance(tensors, Sequence) else [tensors]) if torch.is_tensor(each)]
    ordinary = ordinary_parameters(running) if running.engine.world_size > 1 else []
    shared = set(map(id, ordinary))
    if not gradients.reaches(roots, lambda leaf: id(leaf) in shared or bool(running.placement.trained_unit_of(leaf))):
        return original(tensors, *args, **kwargs)
    check_hooks(running)
    create_graph = kwargs.get("create_graph", len(args) > 2 and args[2])
    gradients.backward(running, roots, lambda: original(tensors, *args, **kwargs), create_graph=create_graph)
    gradients.average(running, ordinary)
    return None


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _in_lockstep(parameters: Iterable[torch.Tensor], call: Function) -> Any:
    """Runs code that every rank runs alike, and that may write to all gradients."""
    running = session.current()
    if running is None or not any(map(running.placement.trained_unit_of, parameters)):
        return call()
    with running.lockstep():
        return call()


def _on_gradients(original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = _listed(parameters)
    return _in_lockstep(parameters, lambda: original(parameters, *args, **kwargs))


def _unscale(original: Function, scaler: object, optimizer: torch.optim.Optimizer) -> Any:
    return _in_lockstep(parameters_of(optimizer), lambda: original(scaler, optimizer))


def _clip_grad_norm(
    original: Function,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    parameters, running = _listed(parameters), session.current()
    is_usual = float(norm_type) == 2 and not error_if_nonfinite
    if is_usual and running and not running.in_lockstep and running.placement.are_whole_parts(parameters):
        return gradients.clip_norm(running, parameters, float(max_norm))
    return _on_gradients(original, parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def install() -> None:
    optimizer = torch.optim.Optimizer
    session.changes.before_forward = _before_forward
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")  # They are dt's.
    wrap(optimizer, "_patch_step_function", _start_optimizer)  # Both making and unpickling an optimizer call it.
    wrap(optimizer, "_process_value_according_to_param_policy", _load_state_value)
    wrap(torch.autograd, "backward", _backward)
    wrap(torch.Tensor, "register_post_accumulate_grad_hook", _register_late_hook)
    wrap(torch.amp.GradScaler, "unscale_", _unscale)
    for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
        wrap(owner, "clip_grad_norm_", _clip_grad_norm)
        wrap(owner, "clip_grad_value_", _on_gradients)
    wrap(torch.nn.utils, "clip_grads_with_norm_", _on_gradients)
    wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _on_gradients)  # An earlier import of clipping reaches it.
