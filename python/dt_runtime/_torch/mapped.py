"""Weights that a loader has mapped from a file, and the conversions that leave them there."""

from collections.abc import Sequence

import torch

from dt_runtime import _C

_WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32}


def original_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The CPU tensor that this one is, or is a lazy copy of, if that may be a part of a file."""
    original = _C._original_of(tensor) if _C.is_paged(tensor) else tensor.data
    is_plain = type(original) is torch.Tensor and original.layout == torch.strided and not _C.is_paged(original)
    if original is None or not is_plain or not original.is_cpu or not original.is_contiguous():
        return None
    return original if original.numel() > 0 and not _C._owns_memory(original) else None


def stand_in(original: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`original.to(device, dtype)`, which takes no memory."""
    return original if (dtype, device.type) == (original.dtype, "cpu") else _C._lazy_copy(original, dtype, device)


def convert(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
    """Returns None if the tensor is in no file, or has been rounded in a way that one conversion would not repeat."""
    original = original_of(tensor)
    if original is None or tensor.dtype not in (original.dtype, _WIDER.get(original.dtype), dtype):
        return None
    return stand_in(original, dtype, device)


def on_host(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Converts the type alone, and lazily if it can."""
    converted = convert(tensor, dtype, torch.device("cpu"))
    return tensor.data.to(dtype) if converted is None else converted


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Does the same for a tensor that stays on the CPU, and that must not follow later writes to its original."""
    if not _C.is_paged(tensor):
        found = find([tensor])
        own = _C._map_again(found, "0") if found.keys() else None
        return tensor.data.to(dtype) if own is None else on_host(own, dtype)
    return on_host(tensor, dtype)


def make_real(tensor: torch.Tensor) -> bool:
    """Gives a lazy copy on the CPU memory of its own, in place. Returns whether it is one."""
    is_lazy = tensor.is_cpu and _C._original_of(tensor) is not None
    if is_lazy and not _C._writes_to(tensor):
        tensor.data.copy_(tensor.data.clone())
    return is_lazy


def find(tensors: Sequence[torch.Tensor]) -> _C.Weights:
    """Those that are unchanged parts of files, under their places in the sequence."""
    originals = {str(index): original_of(tensor) for index, tensor in enumerate(tensors)}
    candidates = {name: original for name, original in originals.items() if original is not None}
    return _C._in_files(candidates) if candidates else _C.Weights({})
