"""How dt puts its own functions in the place of a library's."""

import contextvars
import functools
import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

Function = Callable[..., Any]


def wrap(owner: object, name: str, replacement: Function) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def hide_from_compiler(*functions: Function) -> None:
    """torch.compile would take each for a part of the model, where it meets one between two graphs."""
    for function in functions:
        after_import("torch._dynamo.eval_frame", functools.partial(_skip_code, function.__code__))


def _skip_code(code: CodeType, module: ModuleType) -> None:
    module.skip_code(code)


def call_with(variable: contextvars.ContextVar[Any], value: object, call: Callable[[], Any]) -> Any:
    token = variable.set(value)
    try:
        return call()
    finally:
        variable.reset(token)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], object]]] = {}

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname in self.actions else None
        if spec is not None:
            wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Function, module: ModuleType) -> None:
        original(module)
        for action in self.actions.pop(module.__name__, ()):
            action(module)


_finder = _Finder()


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Calls `action` once the script has imported the module. Importing it here would cost every script seconds."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _finder.actions.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
