"""The changes to torch's modules and tensors that a script needs. Each leaves unmanaged tensors as they were."""

import contextlib
import contextvars
import functools
import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch import kernels, loading, mapped, moving, saved_tensors, session, training_patches
from dt_runtime._torch.parts import is_plain, set_data
from dt_runtime._torch.saved_weight import SavedWeight
from dt_runtime._torch.wrapping import Function, call_with, wrap

# While torch.save runs, a paged tensor of this size waits in a file, and not in memory.
SPOOLED_BYTES = 1 << 20

_spool = contextvars.ContextVar[Path | None]("spool", default=None)
_occasion = contextvars.ContextVar[int | None]("occasion", default=None)
_occasions = itertools.count()


def _state_dict(original: Function, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    if _occasion.get() is not None:
        return original(module, *args, **kwargs)
    occasion = next(_occasions)
    result = call_with(_occasion, occasion, lambda: original(module, *args, **kwargs))
    for name, value in result.items():  # A quantised layer writes its entries itself.
        if type(value) is torch.Tensor and _C.is_paged(value):
            result[name] = SavedWeight.of(value, occasion)
    return result


def _save_to_state_dict(
    original: Function, module: torch.nn.Module, destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    original(module, destination, prefix, keep_vars)
    occasion = _occasion.get()
    for name, parameter in module._parameters.items():
        if not keep_vars and type(parameter) is torch.nn.Parameter and _C.is_paged(parameter):
            destination[prefix + name] = SavedWeight.of(parameter, next(_occasions) if occasion is None else occasion)


def _on_a_copy(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For what reads a tensor's memory without an operator."""
    if type(tensor) is not SavedWeight and _C.is_paged(tensor):
        tensor = tensor.detach().to("cpu", copy=True).requires_grad_(tensor.requires_grad)
    return original(tensor, *args, **kwargs)


def _numpy(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if type(tensor) is not SavedWeight and mapped.make_real(tensor):
        return original(tensor, *args, **kwargs)
    return _on_a_copy(original, tensor, *args, **kwargs)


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


def _names_in_use() -> bytes:
    """Has a line that ends in the name of each file that the process has mapped or open."""
    names = [Path("/proc/self/maps").read_bytes()]
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            names.append(os.fsencode(descriptor.readlink()) + b"\n")
    return b"".join(names)


def _save(original: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> Any:
    folder = Path(f).parent if isinstance(f, str | os.PathLike) else None
    # Weights may still be read from the old file, and can be once it has no name.
    if folder and os.path.isfile(f) and os.fsencode(os.path.realpath(f)) + b"\n" in _names_in_use():
        os.unlink(os.path.realpath(f))
    return call_with(_spool, folder, lambda: original(obj, f, *args, **kwargs))


def _assign_data(parameter: torch.nn.Parameter, values: torch.Tensor) -> None:
    running = session.current()
    if running is None or not isinstance(values, torch.Tensor) or not running.placement.trained_unit_of(parameter):
        set_data(parameter, values)
    elif (
        _C._storage_id(values) == _C._storage_id(parameter)
        and values.shape == parameter.shape
        and values.is_contiguous()
        and values.dtype == parameter.dtype
    ):
        pass
    elif running.placement.assign(parameter, values):
        running.say_once("a tensor that is assigned to a trained parameter's .data is copied, and does not follow it.")
    else:
        running.placement.detach([parameter])
        running.placement.on_change()
        set_data(parameter, values)


def _copy_parameter(original: Function, parameter: torch.nn.Parameter, memo: dict[int, Any]) -> Any:
    """A copy of a paged model is paged too."""
    running = session.current()
    if running is None or id(parameter) in memo or not is_plain(parameter) or not running.placement.has(parameter):
        return original(parameter, memo)
    memo[id(parameter)] = running.placement.copy(parameter)
    return memo[id(parameter)]


def _cpu(original: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = original(tensor, *args, **kwargs)
    return result.clone() if _C.is_paged(result) and not mapped.make_real(result) else result


@functools.cache
def install() -> None:
    """Changes torch for good. It starts no engine, since the script may want none, or make its own."""
    wrap(torch.nn.Module, "state_dict", _state_dict)
    wrap(torch.nn.Module, "_save_to_state_dict", _save_to_state_dict)
    wrap(torch.Tensor, "numpy", _numpy)
    wrap(torch.Tensor, "tolist", _on_a_copy)
    wrap(torch.Tensor, "__reduce_ex__", _reduce)
    wrap(torch.Tensor, "__deepcopy__", _copy_tensor)
    wrap(torch.Tensor, "cpu", _cpu)
    wrap(torch, "save", _save)
    wrap(torch.nn.Parameter, "__deepcopy__", _copy_parameter)
    torch.nn.Parameter.data = property(vars(torch._C.TensorBase)["data"].__get__, _assign_data)  # type: ignore[assignment]
    for part in (kernels, loading, moving, saved_tensors, training_patches):
        part.install()
