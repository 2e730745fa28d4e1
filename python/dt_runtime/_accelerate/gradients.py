"""Backward and clipping, over both the engine's gradients and those that stay in `.grad`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._accelerate.placement import in_pieces
from dt_runtime._accelerate.session import Session

# Gradients in `.grad` travel in pieces of about this size.
PIECE_BYTES = 1 << 25


class _WithOptions(torch.autograd.Function):
    """Runs a loss's own backward, with options that the engine's has no place for, inside the engine's."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, work: tuple[torch.Tensor, dict[str, Any]]) -> torch.Tensor:
        context.work = work
        return anchor.clone()

    @staticmethod
    def backward(context: Any, *factors: torch.Tensor) -> tuple[None, None]:
        loss, options = context.work
        given = options.pop("gradient", None)
        loss.backward((factors[0] if given is None else factors[0] * given).to(loss).expand_as(loss), **options)
        return None, None


def _present(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def backward(session: Session, loss: torch.Tensor, plain: Sequence[torch.Tensor], options: dict[str, Any]) -> None:
    """Collective. Adds the gradient of `loss`. The `plain` parameters' `.grad` never shows the loss scale."""
    engine = session.meet()
    session.placement.before_backward()
    if not session.placement.optimizers:
        loss.backward(**options)
        return
    if options:
        anchor = torch.zeros((), device=loss.device, requires_grad=True)
        loss = _WithOptions.apply(anchor, (loss, options))
    scale = engine.loss_scale
    for gradient in _present(plain) if scale != 1 else ():
        gradient.mul_(scale)
    engine.backward(loss.float() * engine.config.gradient_accumulation_steps)
    for gradient in _present(plain) if scale != 1 else ():
        gradient.div_(scale)


def average(engine: _C.Engine, plain: Sequence[torch.Tensor]) -> None:
    """Collective. A rank without a gradient counts as zeros."""
    if engine.world_size == 1 or not plain:
        return
    anywhere = engine.all_reduce([parameter.grad is not None for parameter in plain], "max")
    used = [parameter for parameter, present in zip(plain, anywhere, strict=True) if present]
    for parameter in used:
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
    with torch.no_grad():
        for piece in in_pieces(_present(used), PIECE_BYTES):
            mean = engine.all_gather(torch.cat([each.flatten().float().cpu() for each in piece])).mean(0)
            for each, part in zip(piece, mean.split([each.numel() for each in piece]), strict=True):
                each.copy_(part.view_as(each))


def are_finite(parameters: Iterable[torch.Tensor]) -> bool:
    return all(bool(gradient.isfinite().all()) for gradient in _present(parameters))


def clip_norm(session: Session, parameters: list[torch.Tensor], max_norm: float, norm_type: float) -> torch.Tensor:
    """Collective. torch's clip_grad_norm_, where the engine has some of the gradients."""
    if float(norm_type) != 2:
        raise _C.InputError(f"dt's fused AdamW clips by the 2-norm, not the {norm_type}-norm. Leave norm_type out.")
    engine = session.meet()
    plain = _present(parameters)
    fused_norm = engine.clip_grad_norm(parameters, math.inf if plain else max_norm)
    norm = math.hypot(fused_norm, float(torch.nn.utils.get_total_norm(plain)))
    if plain and math.isfinite(norm) and max_norm < norm + 1e-6:
        factor = max_norm / (norm + 1e-6)
        engine.clip_grad_norm(parameters, factor * (fused_norm + 1e-6))
        for gradient in plain:
            gradient.mul_(factor)
    return torch.tensor(norm, device=engine.device)
