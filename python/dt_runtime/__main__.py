"""`python -m dt_runtime script.py ...` or `-m module ...`: runs a script with its training on dt's engine."""

import contextlib
import os
import runpy
import sys
import traceback
from pathlib import Path

import torch

from dt_runtime import _C, _dry_run, _stand_in

FAILED, BAD_INPUT, DOES_NOT_FIT = 1, 2, 3


def run_script(arguments: list[str]) -> None:
    is_dry_run = "DT_DRY_RUN_STEPS" in os.environ
    _stand_in.install()
    if is_dry_run:
        _dry_run.go_offline()
    # These imports are here so that they run under dt::run, where a failure ends the other ranks too.
    import accelerate

    from dt_runtime._accelerate import state, trainer
    from dt_runtime._accelerate.accelerator import Accelerator
    from dt_runtime._torch import distributed, module_patches, session

    session.script.launched_as = os.getpid()
    for part in (module_patches, distributed, state, trainer):
        part.install()
    accelerate.Accelerator = accelerate.accelerator.Accelerator = Accelerator
    with session.ending(), _dry_run.watching() if is_dry_run else contextlib.nullcontext():
        if "RANK" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ:  # Only MPI knows it under srun.
            distributed.export_ranks(session.start().engine)
        try:
            if arguments[0] == "-m":
                sys.argv = arguments[1:]
                runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
            else:
                sys.argv = arguments
                sys.path[0] = str(Path(arguments[0]).resolve().parent)
                runpy.run_path(arguments[0], run_name="__main__")
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise


def main() -> int:
    arguments = sys.argv[1:]
    if arguments in ([], ["-m"]):
        print(__doc__, file=sys.stderr)
        return BAD_INPUT
    own_status = 0

    def body() -> tuple[int, str] | None:
        nonlocal own_status
        try:
            run_script(arguments)
        except SystemExit as ending:
            if not isinstance(ending.code, int):
                return FAILED, str(ending.code)
            own_status = ending.code
            return FAILED, f"the script ended with status {own_status}."
        except _dry_run.DoesNotFit as verdict:
            return DOES_NOT_FIT, str(verdict)
        except BaseException as error:
            traceback.print_exc()
            if isinstance(error, _C.InputError | torch.OutOfMemoryError):
                return BAD_INPUT if isinstance(error, _C.InputError) else DOES_NOT_FIT, str(error)
            return FAILED, f"{type(error).__name__}: {error}"
        finally:
            sys.stdout.flush()
        return None

    status = _C._run(body)
    return own_status or status


if __name__ == "__main__":
    sys.exit(main())
