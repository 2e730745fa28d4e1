"""Follows a script through its first steps on the simulated GPU, ends it, and prints whether it fits.

dt_launch has shut the process in a sandbox. What is done here for services only keeps the script from failing there.
"""

import contextlib
import os
import shutil
import weakref
from collections import Counter
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from dt_runtime import _C
from dt_runtime._torch import session
from dt_runtime._torch.wrapping import Function, after_import, wrap

_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "SWANLAB_MODE": "disabled",
    "CLEARML_OFFLINE_MODE": "1",
}
_PATIENCE = 8
_UPLOADS = ("create_branch", "create_commit", "upload_file", "upload_folder", "upload_large_folder")


class DoesNotFit(Exception):
    """Its text is the plan."""


class _Over(BaseException):
    """A script's `except Exception` lets it pass."""


class _Watcher:
    def __init__(self, steps: int) -> None:
        self._wanted_steps = steps
        self._steps: Counter[int] = Counter()
        self._trained = weakref.WeakSet[torch.nn.Module]()
        self.phases = ["loading"]
        self._phase = "loading"

    @property
    def steps(self) -> int:
        return max(self._steps.values(), default=0)

    @property
    def idle_optimizers(self) -> list[str]:
        return sorted(type(each).__name__ for each in session.optimizers if not self._steps[id(each)])

    @property
    def _last_step(self) -> int:
        """One optimizer may step far more rarely than another, as a generator's does beside a critic's."""
        return self._wanted_steps * (_PATIENCE if self.idle_optimizers else 1)

    def enter(self, phase: str) -> None:
        if phase != self._phase and (running := session.current()) and not running.is_busy:
            _C._see_phase(running.engine, phase)
            self._phase = phase
            self.phases += [] if phase in self.phases else [phase]

    def before_forward(self, module: torch.nn.Module, _inputs: object) -> None:
        if session.has_own_engine():
            raise _C.InputError(
                "a dry run cannot follow a script that makes its own dt_runtime.Engine. Try --device sim."
            )
        is_done = self.steps >= self._wanted_steps and self.steps >= self._last_step
        may_begin = self._phase != "training" or is_done
        if may_begin and torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()):
            if is_done:
                raise _Over
            self._trained.add(module)
            self.enter("training")
        elif self._phase == "loading":
            self.enter("encoding")
        elif not torch.is_grad_enabled() and self._is_trained(module):
            self.enter("validation")

    def _is_trained(self, module: torch.nn.Module) -> bool:
        """A pipeline is given the model without its wrappers."""
        return any(
            module in (each, getattr(each, "module", None), getattr(each, "_orig_mod", None)) for each in self._trained
        )

    def before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self._steps[id(optimizer)] >= self._last_step:
            raise _Over
        self.enter("training")

    def after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        before = self.steps
        self._steps[id(optimizer)] += 1
        if self.steps > before:
            _C._see_step(session.start().engine)

    def state_dict(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if self.steps:
            self.enter("saving")
        return original(*args, **kwargs)


def _answer_for_the_hub(module: ModuleType) -> None:
    def create_repo(_api: object, repo_id: str, **_options: object) -> object:
        return module.RepoUrl(f"{module.constants.ENDPOINT}/{repo_id if '/' in repo_id else f'user/{repo_id}'}")

    for name, answer in {"create_repo": create_repo, **dict.fromkeys(_UPLOADS, lambda *_, **__: None)}.items():
        setattr(module.HfApi, name, answer)
        setattr(module, name, getattr(module.api, name))


def go_offline() -> None:
    """Comes before the libraries are imported, which read these variables once."""
    os.environ.update(_OFFLINE)
    after_import("huggingface_hub.hf_api", _answer_for_the_hub)


def _describe(watcher: _Watcher, has_ended: bool) -> str:
    text = f"The dry run saw {', '.join(watcher.phases)} and {watcher.steps} optimizer steps"
    if not has_ended and (idle := watcher.idle_optimizers):
        return f"{text}. One {idle[0]} has not stepped yet, so its work is NOT in this plan: raise --dry_run_steps."
    if has_ended:
        return f"{text}, which is the whole script."
    unseen = " or ".join(phase for phase in ("validation", "saving") if phase not in watcher.phases)
    return f"{text}, but no {unseen}. --dry_run_steps N goes on to step N." if unseen else f"{text}."


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Surrounds the script."""
    watcher = _Watcher(int(os.environ["DT_DRY_RUN_STEPS"]))
    session.start()
    torch.nn.modules.module.register_module_forward_pre_hook(watcher.before_forward)
    register_optimizer_step_pre_hook(watcher.before_step)
    register_optimizer_step_post_hook(watcher.after_step)
    wrap(torch.nn.Module, "state_dict", watcher.state_dict)
    has_ended = False
    try:
        yield
        has_ended = True
    except _Over:
        pass
    except Exception as error:
        if not isinstance(error, _C.InputError):
            error.add_note("dt: this is a dry run, which has no network, and in which large tensors hold zeros.")
        raise
    finally:
        if folder := os.environ.get("DT_DRY_RUN_FOLDER"):
            shutil.rmtree(folder, ignore_errors=True)
    if not watcher.steps:
        raise _C.InputError("the script ended before any optimizer step, so the dry run cannot say whether it fits.")
    engine = session.start().meet()
    fits, plan = _C._end_dry_run(engine)
    text = f"{plan}\n{_describe(watcher, has_ended)}"
    if engine.all_reduce([not fits], "max")[0]:
        raise DoesNotFit(text)
    if engine.rank == 0:
        print(f"\n{text}")
