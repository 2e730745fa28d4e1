"""The one engine that all of a script's models and optimizers share, and the ranks' meetings around it."""

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.utils.weak
from torch.utils.hooks import RemovableHandle

from dt_runtime import _C
from dt_runtime._torch import saved_tensors
from dt_runtime._torch.loose import LooseTensors
from dt_runtime._torch.placement import Placement


class Changes:
    """Calls `before_forward` at the next forward once the script has had a chance to thaw, add or move parameters.

    Any hook on all modules slows every call of one, so it is there only until then.
    """

    def __init__(self) -> None:
        self.before_forward: Callable[[], bool] = lambda: True
        """Returns whether it has seen to the changes."""
        self._hook: RemovableHandle | None = None

    def note(self) -> None:
        if self._hook is None:
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)

    def _on_forward(self, _module: torch.nn.Module, _inputs: object) -> None:
        if torch.compiler.is_compiling() or threading.current_thread() is not threading.main_thread():
            return
        if self._hook is not None and self.before_forward():
            self._hook.remove()
            self._hook = None


changes = Changes()
optimizers = weakref.WeakSet[torch.optim.Optimizer]()
"""All that the script has made."""


def _optimizer_state() -> set[int]:
    return {id(value) for optimizer in optimizers for entry in optimizer.state.values() for value in entry.values()}


class Session:
    def __init__(self, config: _C.Config) -> None:
        self.engine = _C.Engine(config)
        self.placement = Placement(self.engine)
        self.placement.on_change = changes.note
        self.loose = LooseTensors(self.placement, _optimizer_state)
        saved_tensors.hooks.serve(self.engine)
        self._all_have_orphans = False
        self.models = weakref.WeakKeyDictionary[torch.nn.Module, None]()
        """The models whose gradients are averaged over the ranks, in the order in which they came."""
        self.replicas = weakref.WeakKeyDictionary[torch.nn.Module, None]()
        """Those of them whose buffers follow rank 0's."""
        self.sent = torch.utils.weak.WeakIdKeyDictionary()
        """The version at which each large buffer last did."""
        self.without_sync = False
        self.has_local_gradients = False
        """The last backward was under no_sync."""
        self.in_backward = False
        self.in_lockstep = False
        self.engines_made = 1
        self.process = os.getpid()
        self._said: set[str] = set()

    def reconfigure(self, config: _C.Config) -> None:
        """Collective, before anything is trained. Models that were moved so far come along."""
        self.meet()
        with self.placement.set_aside():
            self.engine.close()
            self.engine = self.placement.frozen.engine = _C.Engine(config)
            self.loose = LooseTensors(self.placement, _optimizer_state)
            saved_tensors.hooks.serve(self.engine)
            self.engines_made += 1

    @property
    def is_busy(self) -> bool:
        return self.in_backward or self.in_lockstep

    def is_in_use(self, parameters: list[torch.Tensor]) -> bool:
        """Collective. Whether on any rank a view or a graph holds data that taking these over would free."""
        with self.lockstep():  # It settles writes, whose copies would count as users.
            return bool(self.engine.all_reduce([self.placement.is_in_use(parameters)], "max")[0])

    def after_step(self) -> None:
        """Collective."""
        changes.note()
        if not self.is_busy:
            self.placement.free_orphans(together=self._all_have_orphans)
            self.placement.frozen.after_step()
            self.loose.after_step()

    @contextlib.contextmanager
    def lockstep(self) -> Iterator[None]:
        """Collective. Surrounds code that every rank runs alike, and that may write to any number of paged tensors."""
        if self.in_lockstep:
            yield
            return
        self._begin_lockstep()
        try:
            yield
        except BaseException:
            self._end_lockstep(settles=False)
            raise
        self._end_lockstep(settles=True)

    def out_of_lockstep(self, call: Callable[[], Any]) -> Any:
        """Collective. Interrupts the lockstep for code that ranks may run differently, such as a step's closure."""
        self._end_lockstep(settles=True)
        result = call()
        self._begin_lockstep()
        return result

    def _begin_lockstep(self) -> None:
        _C._begin_lockstep(self.meet())
        self.in_lockstep = True

    def _end_lockstep(self, *, settles: bool) -> None:
        self.in_lockstep = False
        _C._end_lockstep(self.engine, settles)

    def say_once(self, message: str) -> None:
        if self.engine.rank == 0 and message not in self._said:
            self._said.add(message)
            print(f"dt: {message}", file=sys.stderr)

    def meet(self) -> _C.Engine:
        """Comes before each collective call, though before a backward only if another rank is found to be here.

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
        longest, lacks_orphans = self.engine.all_reduce([len(path), not self.placement.has_shared_orphans], "max")
        length, self._all_have_orphans = int(longest), not lacks_orphans
        if length > 0:
            padded = torch.tensor(path + [0] * (length - len(path)), dtype=torch.uint8, device="cpu")
            first = next(row for row in self.engine.all_gather(padded).tolist() if row[0] != 0)
            _C.save_checkpoint(self.engine, os.fsdecode(bytes(first).rstrip(b"\0")), joins=folder is None).wait()
        return length > 0


@dataclass
class Script:
    """What is known of the script, also before it has an engine."""

    launched_as: int | None = None
    """The id of the process that dt_launch started. A Python that merely imported dt has none."""
    has_accelerator: bool = False

    @property
    def launched(self) -> bool:
        """False also in a forked child, such as a data loader's worker, whose transforms are modules too."""
        return self.launched_as == os.getpid()


script = Script()
_sessions: list[Session] = []


def has_own_engine() -> bool:
    return _C._engines_made() > sum(session.engines_made for session in _sessions)


def takes_plain_loops() -> bool:
    """Whether dt is to take over optimizers that the script has given to nobody."""
    return script.launched and not script.has_accelerator and not has_own_engine()


def was_asked_in_vain() -> bool:
    """Whether dt_launch was given settings or ranks that have had no effect so far."""
    if not script.launched or has_own_engine():
        return False
    running, given, default = start(), _C.Config.from_environment(), _C.Config()
    settings = [name for name, value in vars(_C.Config).items() if isinstance(value, property)]
    was_asked = running.engine.world_size > 1 or any(
        getattr(given, name) != getattr(default, name) for name in settings
    )
    return was_asked and running.placement.is_empty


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
            saved_tensors.hooks.serve(None)
            device = _sessions[0].engine.device
            _sessions.pop().engine.__exit__(*sys.exc_info())
            _C._wait_for_autograd(device)


def _end_at_exit() -> None:
    uncaught = getattr(sys, "last_value", None)
    if current():
        if uncaught is not None and not hasattr(sys, "ps1"):
            _sessions.pop().engine.__exit__(type(uncaught), uncaught, None)
        with ending():
            pass
