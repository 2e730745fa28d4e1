"""The one engine that all of a process's accelerators share, and the ranks' meetings around it."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from dt_runtime import _C
from dt_runtime._accelerate.placement import Placement


class Session:
    def __init__(self, config: _C.Config) -> None:
        self.engine = _C.Engine(config)
        self.placement = Placement(self.engine, self.say_once)
        self.process = os.getpid()
        self._said: set[str] = set()

    def reconfigure(self, config: _C.Config) -> None:
        """Collective, before anything is trained. Models that were moved so far come along."""
        self.meet()
        with self.placement.set_aside():
            self.engine.close()
            self.engine = self.placement.engine = _C.Engine(config)

    def say_once(self, message: str) -> None:
        if self.engine.rank == 0 and message not in self._said:
            self._said.add(message)
            print(f"dt: {message}", file=sys.stderr)

    def meet(self) -> _C.Engine:
        """Comes before each collective call.

        Scripts save on the main process alone, but every rank holds a share of the state. So the others learn here
        that a save is wanted, and take part before they go on. No step can have come since, and what they have
        written to weights meanwhile stays out of it.
        """
        while self.engine.world_size > 1 and self._save_if_asked(None):
            pass
        return self.engine

    def save(self, folder: Path) -> None:
        """One rank may call it alone."""
        self._save_if_asked(folder)

    def _save_if_asked(self, folder: Path | None) -> bool:
        path = list(os.fsencode(folder.absolute())) if folder else []
        length = int(self.engine.all_reduce([len(path)], "max")[0])
        if length > 0:
            padded = torch.tensor(path + [0] * (length - len(path)), dtype=torch.uint8, device="cpu")
            first = next(row for row in self.engine.all_gather(padded).tolist() if row[0] != 0)
            _C.save_checkpoint(self.engine, os.fsdecode(bytes(first).rstrip(b"\0")), joins=folder is None).wait()
        return length > 0


_sessions: list[Session] = []


def current() -> Session | None:
    """None also in a forked child, such as a data loader's worker."""
    return _sessions[0] if _sessions and _sessions[0].process == os.getpid() else None


def start(config: _C.Config | None = None) -> Session:
    """Collective the first time."""
    if not _sessions:
        _sessions.append(Session(config or _C.Config.from_environment()))
        atexit.register(_end_at_exit)
    return _sessions[0]


@contextlib.contextmanager
def ending() -> Iterator[None]:
    """Closes the engine afterwards. Until all ranks are that far, it serves those that still run or save models."""
    try:
        yield
        if _sessions:
            _sessions[0].meet()
    finally:
        if _sessions:
            _sessions.pop().engine.__exit__(*sys.exc_info())


def _end_at_exit() -> None:
    uncaught = getattr(sys, "last_value", None)
    if current():
        if uncaught is not None and not hasattr(sys, "ps1"):
            _sessions.pop().engine.__exit__(type(uncaught), uncaught, None)
        with ending():
            pass
