"""torch.distributed over the engine, so that accelerate's helpers and a script's own calls reach the other ranks."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.utils import _to_kwargs

from dt_runtime import _C
from dt_runtime._torch.session import Session, start
from dt_runtime._torch.wrapping import Function, wrap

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


_init_process_group = dist.init_process_group


def connect(session: Session) -> None:
    """Makes the engine's connection the default group."""
    if dist.is_initialized():
        return

    def create(_store: object, _rank: int, size: int, _timeout: object) -> EngineGroup:
        if size != session.engine.world_size:
            raise _C.InputError("dt has no groups of some of the ranks. Use the default group.")
        return EngineGroup(session)

    if not hasattr(dist.Backend, BACKEND.upper()):
        dist.Backend.register_backend(BACKEND, create, devices=["cpu"])
    engine = session.engine
    _init_process_group(
        BACKEND, store=torch._C._distributed_c10d.HashStore(), rank=engine.rank, world_size=engine.world_size
    )


def export_ranks(engine: _C.Engine) -> None:
    """Collective. Completes torchrun's variables, where the launcher could not tell them."""
    local_ranks = engine.all_gather(torch.tensor(engine.local_rank, device="cpu")).tolist()
    numbers = {"RANK": engine.rank, "WORLD_SIZE": engine.world_size, "LOCAL_RANK": engine.local_rank}
    os.environ.update(
        {name: str(number) for name, number in numbers.items()}, LOCAL_WORLD_SIZE=str(max(local_ranks) + 1)
    )


def replicate(session: Session, model: torch.nn.Module, *, paged: bool = True) -> None:
    """Collective. Gives every rank rank 0's model, and from now on averages its gradients."""
    engine = session.meet()
    session.models[model] = None
    if paged:
        session.placement.adopt(model, together=True)
        model.to(engine.device)
    if engine.world_size > 1:
        for buffer in model.buffers():
            buffer.detach().copy_(engine.all_gather(buffer.cpu())[0])


class Replica(torch.nn.parallel.DistributedDataParallel):
    """Takes the place of DistributedDataParallel. The engine does its work, so this only passes calls on."""

    # Libraries read these to learn what they must do for DDP's own reducer.
    static_graph = False
    require_backward_grad_sync = False

    def __init__(self, module: torch.nn.Module, *args: Any, _replicated: bool = False, **options: Any) -> None:
        torch.nn.Module.__init__(self)
        self.module = module
        self._moves_inputs = bool(options.get("device_ids") or (args and args[0]))
        session = start()
        if session.engine.world_size > 1 and options.get("broadcast_buffers") is not False:
            session.replicas[module] = None
        if _replicated:
            return
        group = options.get("process_group")
        if options.get("mixed_precision") or (group is not None and group.size() != session.engine.world_size):
            raise _C.InputError("dt's DistributedDataParallel spans all ranks, and leaves mixed precision to autocast.")
        if strays := {p.device for p in module.parameters() if not session.placement.is_device(p.device)}:
            raise _C.InputError(
                f"this model is on {strays.pop()}, and dt trains on {session.engine.device}. Move it there, or name "
                "another --device."
            )
        replicate(session, module)

    def register_comm_hook(self, state: object, hook: Function) -> None:
        raise _C.InputError("dt reduces gradients by itself, in fp32. Leave the communication hook out.")

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._moves_inputs:
            (args,), (kwargs,) = (
                _to_kwargs(args, kwargs, start().engine.device, False) if args or kwargs else ([()], [{}])
            )
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        session = start()
        before, session.without_sync = session.without_sync, True
        try:
            yield
        finally:
            session.without_sync = before

    train = torch.nn.Module.train
    __getstate__ = torch.nn.Module.__getstate__
    __setstate__ = torch.nn.Module.__setstate__


def _start_group(_original: Function, *_args: Any, **options: Any) -> None:
    """Whatever back end a script names, its ranks are connected already."""
    session = start()
    if options.get("world_size", -1) not in (-1, session.engine.world_size):
        raise _C.InputError(
            f"the script expects {options['world_size']} ranks, and dt_launch has started {session.engine.world_size}. "
            "Pass --num_processes, and let the script start no processes of its own."
        )
    connect(session)


def install() -> None:
    for owner in (dist, dist.distributed_c10d):
        wrap(owner, "init_process_group", _start_group)
    for module in (torch.nn.parallel, torch.nn.parallel.distributed):
        vars(module)["DistributedDataParallel"] = Replica
