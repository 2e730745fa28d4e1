"""torch.distributed over the engine, so that accelerate's helpers and a script's own calls reach the other ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from dt_runtime import _C
from dt_runtime._accelerate.session import Session

BACKEND = "dt"


def _combine(stacked: torch.Tensor, operation: Any) -> torch.Tensor:
    pairwise: list[tuple[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]] = [
        (dist.ReduceOp.SUM, torch.add),
        (dist.ReduceOp.AVG, torch.add),
        (dist.ReduceOp.PRODUCT, torch.mul),
        (dist.ReduceOp.MIN, torch.minimum),
        (dist.ReduceOp.MAX, torch.maximum),
        (dist.ReduceOp.BAND, torch.bitwise_and),
        (dist.ReduceOp.BOR, torch.bitwise_or),
        (dist.ReduceOp.BXOR, torch.bitwise_xor),
    ]
    for known, function in pairwise:
        if operation == known:
            total = functools.reduce(function, stacked.unbind())
            return total / len(stacked) if operation == dist.ReduceOp.AVG else total
    raise _C.InputError(f"dt cannot reduce by {operation}. Gather the tensors, and combine them.")


def _done(result: object) -> Any:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


class EngineGroup(dist.ProcessGroup):
    """Every call is a gather through host memory: enough for losses, metrics and seeds."""

    def __init__(self, session: Session) -> None:
        super().__init__(session.engine.rank, session.engine.world_size)
        self._session = session

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._session.meet().all_gather(tensor.detach().cpu())

    def getBackendName(self) -> str:
        return BACKEND

    def barrier(self, opts: Any = None) -> Any:
        self._session.meet().barrier()
        return _done(None)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors:
            tensor.detach().copy_(_combine(self._gather(tensor), opts.reduceOp))
        return _done(tensors)

    def reduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self.allreduce(tensors if self.rank() == opts.rootRank else [t.clone() for t in tensors], opts)

    def broadcast(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        for tensor in tensors:
            tensor.detach().copy_(self._gather(tensor)[opts.rootRank])
        return _done(tensors)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        parts = self._gather(inputs[0])
        for output, part in zip(outputs[0] if outputs else [], parts, strict=False):  # gather() has them on one rank.
            output.detach().copy_(part)
        return _done(outputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self.allgather(outputs, inputs)

    def all_gather_single(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        output.detach().copy_(self._gather(tensor).view_as(output))
        return _done(output)

    def _allgather_base(self, output: Any, tensor: Any, opts: Any = None) -> Any:
        return self.all_gather_single(output, tensor)


def connect(session: Session) -> None:
    if session.engine.world_size == 1 or dist.is_initialized():
        return

    def create(_store: object, _rank: int, size: int, _timeout: object) -> EngineGroup:
        if size != session.engine.world_size:
            raise _C.InputError("dt has no groups of some of the ranks. Use the default group.")
        return EngineGroup(session)

    if not hasattr(dist.Backend, BACKEND.upper()):
        dist.Backend.register_backend(BACKEND, create, devices=["cpu"])
    engine = session.engine
    dist.init_process_group(
        BACKEND, store=torch._C._distributed_c10d.HashStore(), rank=engine.rank, world_size=engine.world_size
    )
