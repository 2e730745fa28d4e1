"""`torch.sim`: what torch's Python side asks of a device's module, for the simulated device."""

import sys

import torch

from dt_runtime import _C


def register() -> None:
    if not hasattr(torch, "sim"):
        torch.utils.rename_privateuse1_backend("sim")
        torch._register_device_module("sim", sys.modules[__name__])


def _generator() -> torch.Generator:
    return _C._default_generator(torch.device("sim", 0))


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


_initialized = True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


class device(torch.accelerator.device_index):
    def __init__(self, _which: object) -> None:
        super().__init__(0)


def empty_cache() -> None:
    """The simulated allocator keeps nothing."""


def synchronize(_device: object = None) -> None:
    torch.accelerator.synchronize()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def manual_seed_all(seed: int) -> None:
    _generator().manual_seed(seed)


manual_seed = manual_seed_all


def get_rng_state(_device: object = None) -> torch.Tensor:
    return _generator().get_state()


def set_rng_state(state: torch.Tensor, _device: object = None) -> None:
    _generator().set_state(state)
