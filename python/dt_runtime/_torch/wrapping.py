"""How dt puts its own functions in the place of a library's."""

import contextvars
import functools
import importlib.abc
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Function = Callable[..., Any]


def wrap(owner: object, name: str, replacement: Function) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def call_with(variable: contextvars.ContextVar[Any], value: object, call: Callable[[], Any]) -> Any:
    token = variable.set(value)
    try:
        return call()
    finally:
        variable.reset(token)


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` once the script has imported the module. Importing it here would cost every script seconds."""

    def execute(original: Function, module: ModuleType) -> None:
        original(module)
        action(module)

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(fullname, path) if fullname == name else None
            if spec is not None:
                wrap(spec.loader, "exec_module", execute)
            return spec

    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())
