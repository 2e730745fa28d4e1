"""The simulated GPU that dt_launch gives a script, which to torch is a CUDA GPU."""

import functools
import os
import sys
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch.wrapping import Function, after_import, wrap


def _keep_from_children() -> None:
    """A child would have the stand-in without dt's operators, and so compute nothing."""
    for name in [name for name in os.environ if name.startswith("CUDA_STAND_IN_")]:
        del os.environ[name]
    for name in ("LD_PRELOAD", "LD_LIBRARY_PATH"):
        if rest := os.environ.pop(name, "").partition(":")[2]:
            os.environ[name] = rest


def _compile(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Triton's kernels need a real GPU. A dry run does not even trace, which takes minutes for a large model."""
    if args and isinstance(args[0], torch.nn.Module):  # Libraries compile functions that they may never call.
        _explain()
    is_dry_run = "DT_DRY_RUN" in os.environ
    kept = {name: value for name, value in kwargs.items() if name not in ("mode", "options")}
    return original(*args, **(kept | {"backend": _trace_only, "disable": is_dry_run or kwargs.get("disable", False)}))


def _trace_only(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
    _explain()
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


@functools.cache
def _explain() -> None:
    print("dt: on a simulated GPU, torch.compile makes no kernels of its own.", file=sys.stderr)


def install() -> None:
    config = _C.Config.from_environment()
    if _C._simulate_cuda(config):
        _keep_from_children()
        os.environ["USE_HUB_KERNELS"] = "0"  # transformers would download kernels that only a real GPU can run.
        after_import("bitsandbytes", lambda _: _C._simulate_cuda(config))  # It has operators of its own.
        wrap(torch, "compile", _compile)
