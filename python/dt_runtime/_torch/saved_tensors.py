"""Shows the engine what autograd saves, so that it can go to the host when the device has no room."""

import functools
import threading
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch.wrapping import Function, wrap

_autograd: Any = torch._C._autograd


class SavedTensorHooks:
    """They lie beneath any of the script's own, for as long as the engine lives. They are the main thread's."""

    def __init__(self) -> None:
        self._pack: Function | None = None
        self._is_pushed = False

    def serve(self, engine: _C.Engine | None) -> None:
        self.pop()
        is_wanted = engine is not None and engine.device.type != "cpu"
        self._pack = functools.partial(_C._save_for_backward, engine) if engine and is_wanted else None
        self.push()

    def push(self) -> None:
        is_free = _autograd._saved_tensors_hooks_is_enabled() and not _autograd._top_saved_tensors_default_hooks(True)
        if self._pack and is_free and not self._is_pushed:
            _autograd._push_saved_tensors_default_hooks(self._pack, _C._SavedTensor.get)
            self._is_pushed = True

    def pop(self) -> None:
        top = _autograd._top_saved_tensors_default_hooks(True)
        if self._is_pushed and top and top[0] is self._pack:
            _autograd._pop_saved_tensors_default_hooks()
            self._is_pushed = False


hooks = SavedTensorHooks()


def _disable(original: Function, *args: Any, **kwargs: Any) -> None:
    """torch.func refuses to run under any hooks, so dt's step aside for it."""
    if threading.current_thread() is threading.main_thread():
        hooks.pop()
    original(*args, **kwargs)


def _enable(original: Function) -> None:
    original()
    if threading.current_thread() is threading.main_thread():
        hooks.push()


def install() -> None:
    wrap(_autograd, "_saved_tensors_hooks_disable", _disable)
    wrap(_autograd, "_saved_tensors_hooks_enable", _enable)
