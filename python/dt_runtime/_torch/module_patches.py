"""The changes to torch's modules and tensors that a script needs. Each leaves unmanaged tensors as they were."""

import contextvars
import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch import session, training_patches
from dt_runtime._torch.placement import set_data
from dt_runtime._torch.saved_weight import SavedWeight
from dt_runtime._torch.wrapping import Function, call_with, wrap

# While torch.save runs, a paged tensor of this size waits in a file, and not in memory.
SPOOLED_BYTES = 1 << 20

_spool = contextvars.ContextVar[Path | None]("spool", default=None)
_converting = contextvars.ContextVar("converting", default=False)
_moving = contextvars.ContextVar("moving", default=False)
_occasion = contextvars.ContextVar[int | None]("occasion", default=None)
_occasions = itertools.count()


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

    result = call_with(_converting, True, lambda: original(module, spare, *args, **kwargs))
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
    return call_with(_moving, to_engine and not is_new_layer, call)


def _to(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, str) and each.startswith("sim") for each in (*args[:1], kwargs.get("device"))):
        session.start()  # torch knows the simulated device only once an engine has opened it.
    return _move(torch._C._nn._parse_to(*args, **kwargs)[0], module, lambda: original(module, *args, **kwargs))


def _cuda(original: Function, module: torch.nn.Module, device: Any = None) -> Any:
    target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    return _move(target, module, lambda: original(module, device))


def _state_dict(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    occasion = _occasion.get()
    return call_with(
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
            destination[prefix + name] = SavedWeight.of(
                placement, parameter, next(_occasions) if occasion is None else occasion
            )


def _on_a_copy(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For what reads a tensor's memory without an operator."""
    if type(tensor) is not SavedWeight and _C.is_paged(tensor):
        tensor = tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)
    return original(tensor, *args, **kwargs)


def _copy_tensor(original: Function, tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
    """torch must not see a passing copy here: `memo` would keep its id, which the next tensor's copy may get."""
    if type(tensor) is SavedWeight or not _C.is_paged(tensor):
        return original(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _reduce(original: Function, tensor: torch.Tensor, protocol: int) -> Any:
    """torch.save keeps every tensor's copy until it has met them all, which for an optimizer is its whole state."""
    folder = _spool.get()
    if folder is None or type(tensor) is not torch.Tensor or not _C.is_paged(tensor) or tensor.nbytes < SPOOLED_BYTES:
        return _on_a_copy(original, tensor, protocol)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".dt-") as file:
        file.write(tensor.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        mapped = torch.from_file(file.name, shared=False, size=tensor.numel(), dtype=tensor.dtype)
    return original(mapped.view(tensor.shape).requires_grad_(tensor.requires_grad), protocol)


def _save(original: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> Any:
    folder = Path(f).parent if isinstance(f, str | os.PathLike) else None
    return call_with(_spool, folder, lambda: original(obj, f, *args, **kwargs))


def _assign_data(parameter: torch.nn.Parameter, values: torch.Tensor) -> None:
    running = session.current()
    if running is None or not isinstance(values, torch.Tensor) or not running.placement.trained_unit_of(parameter):
        set_data(parameter, values)
    elif values is not parameter and not running.placement.assign(parameter, values):
        running.placement.take_back([parameter], together=False)
        running.placement.may_have_changed = True
        set_data(parameter, values)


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


def _before_forward(module: torch.nn.Module, _inputs: object) -> None:
    if threading.current_thread() is threading.main_thread():
        training_patches.before_forward()
        if running := session.current():
            running.headroom.before_forward(running.engine, module)


@functools.cache
def install() -> None:
    """Changes torch for good. It starts no engine, since the script may want none, or make its own."""
    wrap(torch.nn.Module, "_apply", _apply)
    wrap(torch.nn.Module, "to", _to)
    wrap(torch.nn.Module, "cuda", _cuda)
    wrap(torch.nn.Module, "state_dict", _state_dict)
    wrap(torch.nn.Module, "_save_to_state_dict", _save_to_state_dict)
    wrap(torch.nn.Module, "__setstate__", _set_state)
    for name in ("numpy", "tolist"):
        wrap(torch.Tensor, name, _on_a_copy)
    wrap(torch.Tensor, "__reduce_ex__", _reduce)
    wrap(torch.Tensor, "__deepcopy__", _copy_tensor)
    wrap(torch.Tensor, "cpu", _cpu)
    wrap(torch, "save", _save)
    wrap(torch.nn.Parameter, "__deepcopy__", _copy_parameter)
    torch.nn.Parameter.data = property(vars(torch._C.TensorBase)["data"].__get__, _assign_data)  # type: ignore[assignment]
    torch.nn.modules.module.register_module_forward_pre_hook(_before_forward)
    training_patches.install()
