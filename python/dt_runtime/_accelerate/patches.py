"""The changes to torch and accelerate that an unchanged script needs. Each leaves unmanaged tensors as they were."""

import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable
from typing import Any

import accelerate
import torch
from accelerate.state import GradientState, PartialState
from accelerate.utils import DistributedType
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dt_runtime import _C
from dt_runtime._accelerate import gradients, process_group, session
from dt_runtime._accelerate.headroom import Headroom
from dt_runtime._accelerate.saved_weight import SavedWeight

Function = Callable[..., Any]

headroom = Headroom()
_converting = contextvars.ContextVar("converting", default=False)
_moving = contextvars.ContextVar("moving", default=False)
_occasion = contextvars.ContextVar[int | None]("occasion", default=None)
_occasions = itertools.count()


def _wrap(owner: object, name: str, replacement: Function) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def _with(variable: contextvars.ContextVar[Any], value: object, call: Callable[[], Any]) -> Any:
    token = variable.set(value)
    try:
        return call()
    finally:
        variable.reset(token)


def _apply(original: Function, module: torch.nn.Module, function: Function, *args: Any, **kwargs: Any) -> Any:
    """What every `to`, `half` and `cpu` comes down to. Parameters that the engine has, or is to get, do not move."""
    running = session.current()
    if running is None or _converting.get():
        return original(module, function, *args, **kwargs)
    placement = running.placement
    placement.convert(module, function)
    arriving = {id(p) for p in module.parameters() if _moving.get() and placement.wants(p)}

    def spare(tensor: torch.Tensor) -> Any:
        if id(tensor) in arriving:
            return tensor.to(function(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype)
        return tensor if placement.unit_of(tensor) else function(tensor)

    result = _with(_converting, True, lambda: original(module, spare, *args, **kwargs))
    if arriving:
        placement.adopt(module, together=False)
    return result


def _move(device: torch.device | None, module: torch.nn.Module, call: Callable[[], Any]) -> Any:
    if device is not None and device.type == "cuda" and torch.cuda.is_available():
        session.start()
    running = session.current()
    # A single layer that requires gradients is an adapter, or a new embedding table, on its way to an optimizer.
    is_new_layer = next(module.children(), None) is None and all(p.requires_grad for p in module.parameters())
    to_engine = running is not None and device is not None and running.placement.is_device(device)
    return _with(_moving, to_engine and not is_new_layer, call)


def _to(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _move(torch._C._nn._parse_to(*args, **kwargs)[0], module, lambda: original(module, *args, **kwargs))


def _cuda(original: Function, module: torch.nn.Module, device: Any = None) -> Any:
    target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    return _move(target, module, lambda: original(module, device))


def _state_dict(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    occasion = _occasion.get()
    return _with(
        _occasion, next(_occasions) if occasion is None else occasion, lambda: original(module, *args, **kwargs)
    )


def _save_to_state_dict(
    original: Function, module: torch.nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    original(module, destination, prefix, keep_vars)
    running, occasion = session.current(), _occasion.get()
    if running is None or keep_vars:
        return
    placement = running.placement
    for name, parameter in module._parameters.items():
        if parameter is not None and placement.unit_of(parameter):
            dtype = placement.saved_type(parameter)
            destination[prefix + name] = (
                SavedWeight.of(placement, parameter, next(_occasions) if occasion is None else occasion)
                if dtype == parameter.dtype
                else placement.read(parameter, dtype)
            )


def _on_a_copy(device: str | None, original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For what reads a tensor's memory without an operator."""
    if type(tensor) is not SavedWeight and _C.is_paged(tensor):
        tensor = tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)
    return original(tensor, *args, **kwargs)


def _copy_parameter(original: Function, parameter: torch.nn.Parameter, memo: dict[int, Any]) -> Any:
    """A copy of a paged model is paged too."""
    running = session.current()
    if running is None or id(parameter) in memo or not running.placement.unit_of(parameter):
        return original(parameter, memo)
    memo[id(parameter)] = running.placement.copy(parameter)
    return memo[id(parameter)]


def _set_state(original: Function, module: torch.nn.Module, state: object) -> None:
    original(module, state)
    if running := session.current():
        running.placement.note_owner(module)


def _cpu(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = original(tensor, *args, **kwargs)
    return result.clone() if _C.is_paged(result) else result


def _fused_optimizers(parameters: Iterable[torch.Tensor]) -> set[_C.Optimizer]:
    running = session.current()
    return {fused for p in parameters if (fused := running.placement.optimizer_of(p))} if running else set()


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _zero_grad(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    if running := session.current():
        running.placement.zero_grad(module.parameters())


def _clip_grad_norm(
    original: Function, parameters: Any, max_norm: float, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Any:
    parameters = _listed(parameters)
    if not _fused_optimizers(parameters):
        return original(parameters, max_norm, norm_type, *args, **kwargs)
    running = session.start()
    if not GradientState().sync_gradients:
        running.say_once("gradients are clipped once a step's last micro-batch has been added, and not before.")
        max_norm = float("inf")
    return gradients.clip_norm(running, parameters, float(max_norm), norm_type)


def _refuse_clipping(original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = _listed(parameters)
    if _fused_optimizers(parameters):
        raise _C.InputError("this would not clip the gradients of dt's fused AdamW. Use accelerator.clip_grad_norm_.")
    return original(parameters, *args, **kwargs)


def _before_own_step(optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
    """An optimizer of the script's own is about to step whatever has a `.grad`."""
    running = session.current()
    if running is None:
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if _fused_optimizers(parameters) and not hasattr(optimizer, "_dt_stepping"):
        raise _C.InputError(
            "this optimizer would change nothing, since dt's fused AdamW has its parameters' gradients. "
            "Give it to accelerator.prepare, and step what that returns."
        )
    if paged := [p for p in parameters if p.grad is not None and running.placement.unit_of(p)]:
        running.say_once(
            f"{type(optimizer).__name__} steps parameters that it did not train at accelerator.prepare. "
            "They and their state stay on the device."
        )
        running.placement.keep_resident(paged, together=False)


def _before_forward(module: torch.nn.Module, _inputs: object) -> None:
    if (running := session.current()) and threading.current_thread() is threading.main_thread():
        headroom.before_forward(running.engine, module)


def describe_ranks(running: session.Session) -> None:
    """Tells accelerate of the ranks and the device, in place of its own start."""
    engine = running.engine
    process_group.connect(running)
    several = DistributedType.MULTI_GPU if engine.device.type == "cuda" else DistributedType.MULTI_CPU
    PartialState._shared_state.update(
        _cpu=engine.device.type == "cpu",
        backend=process_group.BACKEND if engine.world_size > 1 else None,
        device=engine.device,
        debug=os.environ.get("ACCELERATE_DEBUG_MODE", "").lower() in ("1", "true", "yes"),
        distributed_type=several if engine.world_size > 1 else DistributedType.NO,
        fork_launched=False,
        local_process_index=engine.local_rank,
        num_processes=engine.world_size,
        process_index=engine.rank,
    )


def _start_state(original: Function, state: PartialState, *args: Any, **kwargs: Any) -> None:
    if not PartialState._shared_state:
        describe_ranks(session.start())
    original(state, *args, **kwargs)


@functools.cache
def adapt_torch() -> None:
    _wrap(torch.nn.Module, "_apply", _apply)
    _wrap(torch.nn.Module, "to", _to)
    _wrap(torch.nn.Module, "cuda", _cuda)
    _wrap(torch.nn.Module, "state_dict", _state_dict)
    _wrap(torch.nn.Module, "_save_to_state_dict", _save_to_state_dict)
    _wrap(torch.nn.Module, "zero_grad", _zero_grad)
    for name in ("__reduce_ex__", "numpy", "tolist"):
        _wrap(torch.Tensor, name, functools.partial(_on_a_copy, "cpu"))
    _wrap(torch.Tensor, "__deepcopy__", functools.partial(_on_a_copy, None))
    _wrap(torch.Tensor, "cpu", _cpu)
    _wrap(torch.nn.Parameter, "__deepcopy__", _copy_parameter)
    _wrap(torch.nn.Module, "__setstate__", _set_state)
    for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
        _wrap(owner, "clip_grad_norm_", _clip_grad_norm)
        _wrap(owner, "clip_grad_value_", _refuse_clipping)
    _wrap(torch.nn.utils, "clip_grads_with_norm_", _refuse_clipping)
    _wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _refuse_clipping)  # What an earlier import reaches.
    register_optimizer_step_pre_hook(_before_own_step)
    torch.nn.modules.module.register_module_forward_pre_hook(_before_forward)


def install_accelerator(accelerator: type) -> None:
    """Puts a class in place of accelerate's. It starts no engine, since the script may want none, or make its own."""
    adapt_torch()
    _wrap(PartialState, "__init__", _start_state)
    accelerate.Accelerator = accelerate.accelerator.Accelerator = accelerator
