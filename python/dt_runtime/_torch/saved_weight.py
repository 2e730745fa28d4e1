"""A managed parameter in a state dict."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import torch

from dt_runtime import _C
from dt_runtime._torch import session

# What looks at a tensor's memory without going through an operator.
_RAW = {"data_ptr", "untyped_storage", "storage", "_typed_storage", "numpy", "__array__", "tolist", "__reduce_ex__"}


class _HostCopy:
    """Read when it is first needed, and again once the parameter has changed."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self._parameter = parameter
        self._dtype = parameter.dtype
        self._values: tuple[tuple[int, ...], torch.Tensor] | None = None

    def like(self, view: torch.Tensor) -> torch.Tensor:
        running = session.current()
        updates = running.placement.updates if running else 0
        version = (updates, self._parameter._version, _C._storage_id(self._parameter), _C._writes_to(self._parameter))
        if self._values is None or self._values[0] != version:
            if running:
                self._values = version, running.placement.read(self._parameter, self._dtype)
            else:  # A lazy copy needs no engine.
                self._values = version, self._parameter.detach().to("cpu", self._dtype, copy=True)
        return self._values[1].view(-1).view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())


_copies = weakref.WeakValueDictionary[tuple[int, int], _HostCopy]()


def _asks_for_cpu(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    targets = (*arguments[1:2], keywords.get("device")) if name == "to" else ()
    return name == "cpu" or any(isinstance(t, str | torch.device) and torch.device(t).type == "cpu" for t in targets)


class SavedWeight(torch.Tensor):
    """Aliases the parameter, as any entry of a state dict does, and costs no memory until it is saved.

    Libraries save from a tensor's address, and find tied weights by it. A paged weight has none, so they get that of a
    copy on the host, which the weight's views and other names share.
    """

    _host: _HostCopy

    @classmethod
    def of(cls, parameter: torch.Tensor, occasion: int) -> Self:
        """Entries of one `occasion` share their copies."""
        host = _copies.setdefault((occasion, id(parameter)), _HostCopy(parameter))
        return cls._over(parameter.detach(), host)

    @classmethod
    def _over(cls, alias: torch.Tensor, host: _HostCopy) -> Self:
        result = alias.as_subclass(cls)
        result._host = host
        return result

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            own = args[0] if args and isinstance(args[0], cls) else None
            if own is None:
                return func(*args, **kwargs)
            if name in _RAW or _asks_for_cpu(name, args, kwargs):
                return func(own._host.like(own), *args[1:], **kwargs)
            if name == "__deepcopy__":  # It takes none of the device's memory until it is written to.
                values = own._host.like(own).clone(memory_format=torch.contiguous_format)
                return values if own.is_cpu else _C._lazy_copy(values, own.dtype, own.device)
            result = func(*args, **kwargs)
            is_view = type(result) is torch.Tensor and _C.is_paged(result)
            return cls._over(result, own._host) if is_view and name != "__get__" else result
