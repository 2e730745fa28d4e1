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
        self._alias = parameter.detach()
        self._version: tuple[int, ...] = ()
        self._values = torch.empty(0, device="cpu")

    def like(self, view: torch.Tensor) -> torch.Tensor:
        running = session.current()
        # The alias loses its values when an optimizer takes the parameter over.
        is_alive = _C._original_of(self._alias) is not None or (
            running and running.placement.frozen.unit_of(self._alias)
        )
        source = self._alias if is_alive else self._parameter
        version = (
            running.placement.updates if running else 0,
            source._version,
            _C._storage_id(source),
            _C._writes_to(source),
        )
        if self._version != (*version, self._values._version):
            with torch.inference_mode(False):
                dtype = self._alias.dtype
                self._values = (
                    running.placement.read(source, dtype) if running else source.detach().to("cpu", dtype, copy=True)
                )
            self._version = (*version, self._values._version)
        return self._values.view(-1).view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())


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
