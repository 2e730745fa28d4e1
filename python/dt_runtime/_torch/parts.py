"""The plain tensors that hold a parameter's bytes, which for a quantised one are several."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from dt_runtime import _C

TRAINABLE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def set_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """torch's own `tensor.data = values`, which takes a trained parameter out of the engine's hands."""
    with torch._C.DisableTorchFunctionSubclass():
        vars(torch._C.TensorBase)["data"].__set__(tensor, values)


def alias_of(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor over the same memory."""
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.data


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.nn.Parameter, torch.Tensor) and _has_bytes(tensor)


def is_trainable(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in TRAINABLE_TYPES


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def _has_bytes(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 0 and not (tensor.is_meta or tensor.is_quantized)


@functools.cache
def _show_paged_tensors_to(kind: type) -> None:
    """LibTorch switches dt's hook off while a subclass works on its inner tensors, so this switches it on again."""
    dispatch = vars(kind)["__torch_dispatch__"]

    def with_paging(cls: type, *args: Any, **kwargs: Any) -> Any:
        return _C._call_with_paging(lambda: dispatch.__get__(None, cls)(*args, **kwargs))

    type.__setattr__(kind, "__torch_dispatch__", classmethod(with_paging))


def parts_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """For a subclass, as those of torchao, optimum-quanto, bitsandbytes and diffusers' GGUF are."""
    kind = type(tensor)
    if hasattr(tensor, "__tensor_flatten__"):
        _show_paged_tensors_to(next(base for base in kind.__mro__ if "__torch_dispatch__" in vars(base)))
        for name in tensor.__tensor_flatten__()[0]:
            yield from parts_of(getattr(tensor, name))
    elif kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not tensor.requires_grad:
        beside = [*vars(tensor).values(), *getattr(getattr(tensor, "quant_state", None), "__dict__", {}).values()]
        for part in (tensor, *(each for each in beside if type(each) is torch.Tensor)):
            # The engine lays tensors out anew, and a kernel may rely on these strides.
            if _has_bytes(alias := alias_of(part)) and alias.is_contiguous():
                yield part
