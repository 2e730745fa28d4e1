"""What `to` does to modules and tensors: it pages models that go to the device, instead of copying them there."""

import contextvars
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch import mapped, session
from dt_runtime._torch.loading import convert_lazily, loading
from dt_runtime._torch.parts import alias_of, is_plain
from dt_runtime._torch.placement import Placement
from dt_runtime._torch.wrapping import Function, call_with, hide_from_compiler, wrap


@dataclass
class _Arrivals:
    """The bytes of quantised weights, which go to the device by their own code and are paged a few at a time."""

    placement: Placement | None
    most_bytes: int = 0
    parts: list[torch.Tensor] = field(default_factory=list)
    size: int = 0

    def add(self, module: torch.nn.Module) -> None:
        parts = self.placement.wanted_parts(module.parameters(recurse=False)) if self.placement else []
        self.parts += parts
        self.size += sum(alias_of(part).nbytes for part in parts)
        if self.size > self.most_bytes:
            self.page()

    def page(self) -> None:
        if self.placement and self.parts:
            self.placement.frozen.manage(self.parts, together=False)
        self.parts, self.size = [], 0


_arrivals = contextvars.ContextVar[_Arrivals | None]("arrivals", default=None)
_moving = contextvars.ContextVar("moving", default=False)


def _apply(original: Function, module: torch.nn.Module, function: Function, *args: Any, **kwargs: Any) -> Any:
    """What every `to`, `half` and `cpu` comes down to. Parameters that the engine has, or is to get, do not move."""
    if arrivals := _arrivals.get():
        result = original(module, function, *args, **kwargs)
        arrivals.add(module)
        return result
    running = session.current()
    placement = running.placement if running else None
    if placement:
        placement.convert(module, function)
    own = {id(p) for p in module.parameters() if is_plain(p)}
    arriving = {id(p) for p in module.parameters() if placement and _moving.get() and placement.wants(p)}

    def spare(tensor: torch.Tensor) -> Any:
        if id(tensor) not in own:
            return function(tensor)
        if placement and placement.has(tensor):
            return tensor
        if id(tensor) not in arriving and mapped.original_of(tensor) is None:
            return function(tensor)
        target = function(torch.empty(0, dtype=tensor.dtype, device="cpu" if id(tensor) in arriving else tensor.device))
        if id(tensor) in arriving:
            return mapped.on_host(tensor, target.dtype)
        if target.is_cpu and (target.dtype != tensor.dtype or _C.is_paged(tensor)):
            return mapped.cast(tensor, target.dtype)
        return function(tensor)

    arrivals = _Arrivals(placement, running.loose.most_bytes) if running and _moving.get() else _Arrivals(None)
    result = call_with(_arrivals, arrivals, lambda: original(module, spare, *args, **kwargs))
    arrivals.add(module)
    arrivals.page()
    if placement and arriving:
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
    device, _, _, layout = torch._C._nn._parse_to(*args, **kwargs)
    if layout in (torch.channels_last, torch.channels_last_3d):
        _explain_layout()
    return _move(device, module, lambda: original(module, *args, **kwargs))


@functools.cache
def _explain_layout() -> None:
    print("dt: paged weights are contiguous. Convolutions run channels-last where their inputs are.", file=sys.stderr)


def _cuda(original: Function, module: torch.nn.Module, device: Any = None) -> Any:
    target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    return _move(target, module, lambda: original(module, device))


def _note_copy(copy: torch.Tensor) -> None:
    running = session.current()
    if running and running.loose.most_bytes and not running.is_busy and _arrivals.get() is None:
        is_own = threading.current_thread() is threading.main_thread() and running.placement.is_device(copy.device)
        if is_own and is_plain(copy) and copy.nbytes >= running.loose.least_bytes:
            running.loose.note_copy(copy)


def _watch_copies(name: str) -> None:
    """A step calls these thousands of times, so what it does is decided in one call."""
    original, may_be_loose = getattr(torch.Tensor, name), _C._is_upload_or_copy_of_paged

    @functools.wraps(original)
    def copy(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if loading.depth and name == "to" and (lazy := convert_lazily(tensor, args, kwargs)) is not None:
            return lazy
        result = original(tensor, *args, **kwargs)
        if result is not tensor and may_be_loose(tensor, result):
            _note_copy(result)
        return result

    hide_from_compiler(copy)
    setattr(torch.Tensor, name, copy)


def _empty_cache(original: Function) -> None:
    """A script calls it after it has deleted a model."""
    if (running := session.current()) and not running.is_busy:
        running.placement.free_orphans(together=False)
    original()


def install() -> None:
    wrap(torch.nn.Module, "_apply", _apply)
    wrap(torch.nn.Module, "to", _to)
    wrap(torch.nn.Module, "cuda", _cuda)
    wrap(torch.cuda, "empty_cache", _empty_cache)
    for name in ("to", "cuda", "clone"):
        _watch_copies(name)
