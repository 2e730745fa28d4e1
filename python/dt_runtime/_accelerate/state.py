"""accelerate's idea of the ranks and the device, taken from the engine."""

import os
from typing import Any

from accelerate.state import PartialState
from accelerate.utils import DistributedType

from dt_runtime._torch import distributed, session
from dt_runtime._torch.wrapping import Function, wrap


def describe_ranks(running: session.Session) -> None:
    """Tells accelerate of the ranks and the device, in place of its own start."""
    engine = running.engine
    if engine.world_size > 1:
        distributed.connect(running)
    several = DistributedType.MULTI_GPU if engine.device.type == "cuda" else DistributedType.MULTI_CPU
    PartialState._shared_state.update(
        _cpu=engine.device.type == "cpu",
        backend=distributed.BACKEND if engine.world_size > 1 else None,
        device=engine.device,
        debug=os.environ.get("ACCELERATE_DEBUG_MODE", "").lower() in ("1", "true", "yes"),
        distributed_type=several if engine.world_size > 1 else DistributedType.NO,
        fork_launched=False,
        local_process_index=engine.local_rank,
        num_processes=engine.world_size,
        process_index=engine.rank,
    )


def _start_state(original: Function, state: PartialState, *args: Any, **kwargs: Any) -> None:
    if not PartialState._shared_state:
        describe_ranks(session.start())
    original(state, *args, **kwargs)


def install() -> None:
    wrap(PartialState, "__init__", _start_state)
