"""Makes `from_pretrained` leave weights in their files, also where it casts them or has a `device_map`."""

import functools
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch import mapped, session
from dt_runtime._torch.loose import live_tensors
from dt_runtime._torch.parts import is_plain, set_data
from dt_runtime._torch.wrapping import Function, after_import, wrap

_MAP_NORESERVE = 0x4000  # Python names it only from version 3.13 on.


@dataclass
class Loading:
    """It is not kept for each thread, since loaders convert tensors in threads of their own."""

    depth: int = 0
    sent_bytes: int = 0


loading = Loading()


def convert_lazily(tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Does `tensor.to(...)` for a loader, or returns None."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad or {"copy", "memory_format"} & kwargs.keys():
        return None
    device, dtype, _, _ = torch._C._nn._parse_to(*args[:3], **kwargs)
    device, dtype = device or tensor.device, dtype or tensor.dtype
    running = session.current()
    if device.type != "cpu":
        if running is None or not running.placement.is_device(device):
            return None
        device = running.engine.device
        _page_quantised(running, tensor.nbytes)
    return None if (device, dtype) == (tensor.device, tensor.dtype) else mapped.convert(tensor, dtype, device)


def _page_quantised(running: session.Session, sent_bytes: int) -> None:
    """A loader that quantises leaves each result on the device, and shows none of them until it has ended."""
    loading.sent_bytes += sent_bytes
    if 0 < running.loose.most_bytes < loading.sent_bytes and threading.current_thread() is threading.main_thread():
        loading.sent_bytes = 0
        parameters = (each for each in live_tensors() if isinstance(each, torch.nn.Parameter))
        running.placement.frozen.manage(running.placement.wanted_parts(parameters), together=False)


@contextmanager
def _in_loader() -> Iterator[None]:
    loading.depth += 1
    try:
        yield
    finally:
        loading.depth -= 1


def _settle(model: torch.nn.Module) -> None:
    """Only parameters may stay lazy, and those that are meant to be on the device become the engine's."""
    for buffer in model.buffers():
        if _C._original_of(buffer) is not None:
            set_data(buffer, buffer.clone())
    if (running := session.current()) and running.engine.device.type != "cpu":
        placement = running.placement
        arrived = [
            p for p in model.parameters() if is_plain(p) and placement.is_device(p.device) and placement.wants(p)
        ]
        placement.frozen.manage(arrived + placement.wanted_parts(model.parameters()), together=False)


def _patch_loader(kind: type, name: str) -> None:
    load = vars(kind)[name].__func__

    @functools.wraps(load)
    def load_lazily(cls: type, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device_map") not in (None, "cpu", "meta") and torch.cuda.is_available():
            session.start()
        with _in_loader():
            result = load(cls, *args, **kwargs)
        _settle(result[0] if isinstance(result, tuple) else result)
        return result

    setattr(kind, name, classmethod(load_lazily))


def _warm_up(original: Function, *args: Any, **kwargs: Any) -> None:
    """It would allocate the whole model on the device."""
    if session.current() is None:
        original(*args, **kwargs)


def _patch_library(kind: str, warm_up: str, module: ModuleType) -> None:
    _patch_loader(getattr(module, kind), "from_pretrained")
    if hasattr(module, warm_up):
        wrap(module, warm_up, _warm_up)


def _map_file(original: Function, filename: str, shared: bool = False, nbytes: int = 0) -> Any:
    """torch asks the kernel for room to write to every page, which it refuses for a file that is larger than memory."""
    if shared or not os.path.isfile(filename) or not 0 < nbytes <= os.path.getsize(filename):
        return original(filename, shared, nbytes)
    with open(filename, "rb") as file:
        pages = mmap.mmap(file.fileno(), nbytes, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()


def install() -> None:
    torch.UntypedStorage.from_file = staticmethod(functools.partial(_map_file, torch.UntypedStorage.from_file))  # type: ignore[method-assign]
    for module, kind, warm_up in (
        ("diffusers.models.modeling_utils", "ModelMixin", "_caching_allocator_warmup"),
        ("transformers.modeling_utils", "PreTrainedModel", "caching_allocator_warmup"),
    ):
        after_import(module, functools.partial(_patch_library, kind, warm_up))
    after_import(
        "diffusers.loaders.single_file_model",
        lambda module: _patch_loader(module.FromOriginalModelMixin, "from_single_file"),
    )
