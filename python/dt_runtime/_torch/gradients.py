"""Backward and clipping, over both the engine's gradients and those that are ordinary tensors."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch.frozen import in_pieces
from dt_runtime._torch.session import Session

# Ordinary gradients travel in pieces of about this size.
PIECE_BYTES = 1 << 25
# A larger buffer is mostly a constant, such as a mask, and travels only once it has been changed.
LARGE_BUFFER_BYTES = 1 << 18


def present(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def reaches(roots: Sequence[torch.Tensor], is_wanted: Callable[[torch.Tensor], bool]) -> bool:
    """Whether backward would come to such a leaf. The search is breadth first, since the last layer usually is one."""
    pending: collections.deque[Any] = collections.deque(root.grad_fn for root in roots)
    seen = {None, *pending}
    while pending:
        node = pending.popleft()
        if type(node).__name__ == "AccumulateGrad" and is_wanted(node.variable):
            return True
        fresh = {following for following, _ in getattr(node, "next_functions", ())} - seen
        seen |= fresh
        pending.extend(fresh)
    return any(root.is_leaf and is_wanted(root) for root in roots)


def explain_no_sync(session: Session) -> None:
    session.say_once(
        "gradients from under no_sync were used without another backward. They are the mean over the ranks, where "
        "DistributedDataParallel's would be each rank's own. For those, call torch.autograd.grad."
    )


def backward(
    session: Session,
    roots: Sequence[torch.Tensor],
    run: Callable[[], object],
    *,
    create_graph: bool = False,
    scale: float = 1,
    complete: bool = True,
) -> None:
    """Collective. `run` makes autograd's backward from `roots`, which carry the loss `scale`."""
    if create_graph and session.placement.trained_units:
        raise _C.InputError(
            "dt's gradients leave the device without their graph, so backward cannot take create_graph=True. For a "
            "gradient penalty, call torch.autograd.grad with it, and add the result to the loss."
        )
    engine = session.engine
    units = session.placement.trained_units
    if session.has_local_gradients and all(p.grad is None for unit in units for p in unit.parameters):
        explain_no_sync(session)
    session.has_local_gradients = session.without_sync and engine.world_size > 1
    session.in_backward = True
    try:
        if not units:
            session.meet()
            run()
        elif not _C._backward(engine, roots, run, scale, complete, True):  # Another rank is in `meet`, as for a save.
            _C._backward(session.meet(), roots, run, scale, complete, False)
    finally:
        session.in_backward = False
        session.placement.on_change()
    if complete and not session.without_sync:
        _share_buffers(session)


def _share_buffers(session: Session) -> None:
    """Collective. DistributedDataParallel does this before the next forward, where one rank may be alone under dt."""
    buffers = [buffer for model in session.replicas for buffer in model.buffers() if buffer.numel() > 0]
    if large := [buffer for buffer in buffers if buffer.nbytes > LARGE_BUFFER_BYTES]:
        changed = session.engine.all_reduce([session.sent.get(each) != each._version for each in large], "max")
        unchanged = {id(buffer) for buffer, is_changed in zip(large, changed, strict=True) if not is_changed}
        buffers = [buffer for buffer in buffers if id(buffer) not in unchanged]
    for piece in in_pieces(buffers, PIECE_BYTES):
        flat = torch.cat([each.data.to(piece[0].device).contiguous().view(-1).view(torch.uint8) for each in piece])
        first = session.engine.all_gather(flat.cpu())[0]
        for each, part in zip(piece, first.split([each.nbytes for each in piece]), strict=True):
            if session.engine.rank > 0:
                each.data.copy_(part.clone().view(each.dtype).view(each.shape))
    for buffer in large:
        session.sent[buffer] = buffer._version


def average(session: Session, parameters: Sequence[torch.Tensor]) -> None:
    """Collective. A rank without a gradient counts as zeros."""
    if session.engine.world_size == 1 or not parameters:
        return
    engine = session.engine
    anywhere = engine.all_reduce([parameter.grad is not None for parameter in parameters], "max")
    used = [parameter for parameter, has_one in zip(parameters, anywhere, strict=True) if has_one]
    sparse = engine.all_reduce(
        [p.grad.sparse_dim() if p.grad is not None and p.grad.is_sparse else 0 for p in used], "max"
    )
    for parameter in used:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
    with torch.no_grad():
        for piece in in_pieces(present(used), PIECE_BYTES):
            flat = [each.flatten().cpu().to(torch.promote_types(each.dtype, torch.float32)) for each in piece]
            mean = engine.all_gather(torch.cat(flat)).mean(0)
            for each, part in zip(piece, mean.split([each.numel() for each in piece]), strict=True):
                each.copy_(part.view_as(each))
    for parameter, dimensions in zip(used, sparse, strict=True):
        if dimensions and parameter.grad is not None:
            parameter.grad = parameter.grad.to_sparse(int(dimensions))


def share_assigned(session: Session, parameters: Iterable[torch.Tensor]) -> None:
    """Collective. A gradient that the script has assigned is its rank's own, and lockstep needs rank 0's on all."""
    if session.engine.world_size == 1:
        return
    engine, gradients = session.meet(), [parameter.grad for parameter in parameters]
    shared = engine.all_reduce([each is None or _C._has_home(each) for each in gradients], "max")
    for gradient, is_shared in zip(gradients, shared, strict=True):
        if gradient is not None and not is_shared and not gradient.is_sparse:
            first = engine.all_gather(gradient.detach().to("cpu", copy=True))[0]
            if engine.rank > 0:
                gradient.data.copy_(first)


def are_finite(parameters: Iterable[torch.Tensor]) -> bool:
    return all(bool(gradient.to_dense().isfinite().all()) for gradient in present(parameters))


def clip_norm(session: Session, parameters: list[torch.Tensor], max_norm: float) -> torch.Tensor:
    """Collective. Does what torch's clip_grad_norm_ does, at no cost for the gradients that the engine has."""
    engine = session.meet()
    ordinary = present(p for p in parameters if not session.placement.trained_unit_of(p))
    engine_norm = engine.clip_grad_norm(parameters, math.inf if ordinary else max_norm)
    norm = math.hypot(engine_norm, float(torch.nn.utils.get_total_norm(ordinary)))
    if ordinary and math.isfinite(norm) and max_norm < norm + 1e-6:
        factor = max_norm / (norm + 1e-6)
        engine.clip_grad_norm(parameters, factor * (engine_norm + 1e-6))
        for gradient in ordinary:
            gradient.mul_(factor)
    return torch.tensor(norm, device=engine.device)
