"""`optimizer.state`, kept off the device: as the engine's arrays, or as tensors paged out as they appear."""

from typing import Any

import torch

from dt_runtime import _C
from dt_runtime._torch.parts import set_data
from dt_runtime._torch.placement import Unit
from dt_runtime._torch.session import Session

Entry = dict[str, Any]
MOMENTS = {"fp32": ("exp_avg", "exp_avg_sq"), "8bit": ("exp_avg", "exp_avg_sq", "exp_avg_scale", "exp_avg_sq_scale")}


def fits_engine(entry: Entry, parameter: torch.Tensor, state_type: str) -> bool:
    """Whether the engine's AdamW can go on from this state of a parameter."""
    return not entry or (
        "step" in entry
        and all(isinstance(entry.get(name), torch.Tensor) for name in MOMENTS[state_type])
        and ("exp_avg_scale" in entry) == (state_type == "8bit")
        and entry["exp_avg"].shape == entry["exp_avg_sq"].shape == parameter.shape
    )


def is_current(entry: Entry, unit: Unit, parameter: torch.Tensor) -> bool:
    """Whether the engine's arrays hold what the entry says."""
    shown = unit.state.get(id(parameter))
    if not entry or not shown:
        return not entry and not shown
    return all(entry.get(name) is array and _C.is_paged(array) for name, array in shown.items())


def show(entry: Entry, unit: Unit, parameter: torch.Tensor, steps: int) -> None:
    """Puts the engine's arrays into the entry, under torch's own keys."""
    unit.state[id(parameter)] = _C._state_of(unit.sharded, parameter)
    entry.update({"step": torch.tensor(float(steps), device="cpu"), **unit.state[id(parameter)]})


def take_in(entry: Entry, unit: Unit, parameter: torch.Tensor) -> None:
    """Collective, in lockstep. Makes the engine's arrays hold what the script has put in the entry, or zeros."""
    earlier = unit.state.pop(id(parameter), {})
    arrays = _C._state_of(unit.sharded, parameter)
    for name, array in arrays.items():
        if not entry:
            array.zero_()
            continue
        given = entry[name]
        array.copy_(given)
        # PyTorch would go on to update the very tensor that it was given.
        is_own = given is earlier.get(name) or not _C.is_paged(given)
        if is_own and (given.dtype, given.device) == (array.dtype, array.device):
            set_data(given, array)
            arrays[name] = given
    if entry:
        entry.update(arrays)
        unit.state[id(parameter)] = arrays


def page_out(session: Session, optimizer: torch.optim.Optimizer, *, arriving: bool) -> None:
    """Collective, in lockstep. State that is `arriving` was loaded or made on the CPU, and belongs on the device."""
    for parameter, entry in optimizer.state.items():
        if not (isinstance(entry, dict) and isinstance(parameter, torch.Tensor) and _C.is_paged(parameter)):
            continue
        for key, value in entry.items():
            if isinstance(value, torch.Tensor):
                entry[key] = value.to(parameter.device) if arriving and key != "step" else value
                _C._page_out(session.engine, entry[key])


def move_to_parameters(optimizer: torch.optim.Optimizer, parameters: list[torch.Tensor]) -> None:
    """Puts the state of parameters that stay on the device beside them."""
    for parameter in parameters:
        entry = optimizer.state.get(parameter, {})
        for key, value in entry.items():
            if isinstance(value, torch.Tensor) and key != "step":
                entry[key] = value.to(parameter.device)
