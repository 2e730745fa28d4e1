"""Which of a script's parameters the engine has, and their ways in and out.

A script moves, converts, grows and freezes its models in any order, and often on one rank alone. So parameters are
handed over in units that can be taken back, and a unit is one rank's own until `prepare` shows that all ranks have it.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.utils.weak

from dt_runtime import _C

# Taking a unit over or back holds it twice for a moment.
UNIT_BYTES = 1 << 30
MANAGEABLE_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_manageable(tensor: torch.Tensor) -> bool:
    """Subclasses, such as quantised weights, have ways of their own."""
    return (
        type(tensor) in (torch.nn.Parameter, torch.Tensor)
        and tensor.dtype in MANAGEABLE_TYPES
        and tensor.layout == torch.strided
        and tensor.numel() > 0
        and not tensor.is_meta
    )


def in_pieces(tensors: Iterable[torch.Tensor], least_bytes: int) -> Iterator[list[torch.Tensor]]:
    """Runs of consecutive tensors, each just long enough to have that size. The last may be smaller."""
    piece: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        piece.append(tensor)
        size += tensor.nbytes
        if size >= least_bytes:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


@dataclass(eq=False)
class Unit:
    """What one call gave the engine."""

    parameters: list[torch.Tensor]
    shared: bool
    """The other ranks have it too, so taking it back is collective."""
    optimizer: _C.Optimizer | None = None
    users: int = 0
    """What _users() gave when the engine took it."""
    not_zeroed: set[int] = field(default_factory=set)
    """The trained parameters that may have gradients, by their ids."""

    def check_zeroed_whole(self) -> None:
        if 0 < len(self.not_zeroed) < len(self.parameters):
            raise _C.InputError(
                "zero_grad was called on only a part of what one optimizer trains, and dt's fused AdamW discards all "
                "gradients or none. To stop training a model, call its requires_grad_(False) before the forward."
            )

    def named(self) -> dict[str, torch.Tensor]:
        return {str(index): parameter for index, parameter in enumerate(self.parameters)}


def _users(parameters: Iterable[torch.Tensor]) -> int:
    """Counts references from C++, as of views and of graphs that wait for backward."""
    return sum(p._use_count() + torch._C._storage_Use_Count(p.untyped_storage()._cdata) for p in parameters)


def _in_units(parameters: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Those that require gradients go apart, since they may soon be wanted back for an optimizer."""
    kinds: dict[tuple[torch.dtype, bool], list[torch.Tensor]] = {}
    for parameter in parameters:
        kinds.setdefault((parameter.dtype, parameter.requires_grad), []).append(parameter)
    for members in kinds.values():
        yield from in_pieces(members, UNIT_BYTES)


class Placement:
    def __init__(self, engine: _C.Engine, say: Callable[[str], None]) -> None:
        self.engine = engine
        self.updates = 0
        """Counts the optimizers' steps."""
        self._say = say
        self._units: list[Unit] = []
        self._unit_of: dict[int, Unit] = {}
        self._owners = torch.utils.weak.WeakIdKeyDictionary()
        self._resident = torch.utils.weak.WeakIdKeyDictionary()
        self._saved_as = torch.utils.weak.WeakIdKeyDictionary()

    def unit_of(self, parameter: torch.Tensor) -> Unit | None:
        """None also once the script has assigned to its `.data`."""
        return self._unit_of.get(id(parameter)) if _C.is_paged(parameter) else None

    def optimizer_of(self, parameter: torch.Tensor) -> _C.Optimizer | None:
        unit = self.unit_of(parameter)
        return unit.optimizer if unit else None

    @property
    def optimizers(self) -> list[_C.Optimizer]:
        return [unit.optimizer for unit in self._units if unit.optimizer]

    def saved_type(self, parameter: torch.Tensor) -> torch.dtype:
        dtype: torch.dtype = self._saved_as.get(parameter, parameter.dtype)
        return dtype

    def read(self, parameter: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A copy on the CPU. One rank may call it alone."""
        return self.engine.weights({"value": parameter}, dtype or parameter.dtype)["value"]

    def is_device(self, device: torch.device) -> bool:
        own = self.engine.device
        return device.type == own.type and (device.index is None or own.index in (None, device.index))

    def convert(self, module: torch.nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Does to the engine's parameters what `function` would do to their type and device. Not collective."""
        changed = []
        for parameter in module.parameters():
            if unit := self.unit_of(parameter):
                result = function(torch.empty(0, dtype=parameter.dtype, device=parameter.device))
                if unit.optimizer:
                    self._saved_as[parameter] = result.dtype
                    if result.dtype != parameter.dtype:
                        self._say(f"trained parameters stay in {parameter.dtype}; state_dict gives {result.dtype}.")
                elif (result.dtype, result.device) != (parameter.dtype, parameter.device):
                    changed.append((parameter, result))
        self.take_back([parameter for parameter, _ in changed], together=False)
        for parameter, result in changed:
            parameter.data = parameter.data.to(result.dtype)
        self._manage([parameter for parameter, result in changed if self.is_device(result.device)], together=False)

    def wants(self, parameter: torch.Tensor) -> bool:
        return is_manageable(parameter) and parameter not in self._resident and not _C.is_paged(parameter)

    def note_owner(self, module: torch.nn.Module) -> None:
        for parameter in filter(lambda each: each is not None, module._parameters.values()):
            self._owners.setdefault(parameter, weakref.WeakSet()).add(module)

    def copy(self, parameter: torch.Tensor) -> torch.nn.Parameter:
        """A managed parameter of this rank's own, with the same values."""
        self.free_orphans(together=False)
        result = torch.nn.Parameter(self.read(parameter), parameter.requires_grad)
        self._manage([result], together=False)
        return result

    def adopt(self, module: torch.nn.Module, *, together: bool) -> None:
        """Manages the module's parameters. `together` is collective: all ranks then share rank 0's values."""
        self.free_orphans(together=together)
        for owner in module.modules():
            self.note_owner(owner)
        if not together or self.engine.world_size == 1:
            self._manage(filter(self.wants, module.parameters()), together=False)
            return
        own = [p for p in module.parameters() if self.wants(p) or ((unit := self.unit_of(p)) and not unit.shared)]
        self._manage(own, together=True)

    def train(self, models: Sequence[Mapping[str, torch.Tensor]], groups: Sequence[_C.ParameterGroup]) -> _C.Optimizer:
        """Collective. Each model has one type. An optimizer that had any of the parameters ends."""
        parameters = [parameter for model in models for parameter in model.values()]
        self.free_orphans(together=True)
        self.take_back(parameters, together=True)
        trained = [_C.TrainedModel(model, dtype=next(iter(model.values())).dtype) for model in models]
        optimizer = self.engine.prepare(trained, groups)
        self._enlist(Unit(parameters, shared=self.engine.world_size > 1, optimizer=optimizer))
        return optimizer

    def keep_resident(self, parameters: Sequence[torch.Tensor], *, together: bool) -> None:
        """Makes them ordinary tensors on the device for good, for an optimizer that runs as it is."""
        self.take_back(parameters, together=together)
        for parameter in parameters:
            self._resident[parameter] = True
            parameter.data = parameter.data.to(self.engine.device)

    def take_back(self, parameters: Sequence[torch.Tensor], *, together: bool) -> None:
        """Those that the engine had become ordinary tensors on the CPU. The rest of their units stays managed."""
        leaving = {id(parameter) for parameter in parameters}
        # The newest first, as the engine finds them. A parameter whose data was replaced is still listed by its unit.
        for unit in self._units[::-1]:
            if not any(id(parameter) in leaving for parameter in unit.parameters):
                continue
            attached = [parameter for parameter in unit.parameters if self.unit_of(parameter) is unit]
            if unit.shared and not together:
                for parameter in attached:
                    if id(parameter) in leaving:
                        parameter.data = self.read(parameter)
            else:
                self._dissolve(unit, attached)
                self._manage([p for p in attached if id(p) not in leaving], together=unit.shared)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Collective. The engine has no parameter for the while."""
        units = [(unit.shared, [p for p in unit.parameters if self.unit_of(p) is unit]) for unit in self._units]
        self.take_back([parameter for unit in self._units for parameter in unit.parameters], together=True)
        yield
        for shared, parameters in units:
            self._manage(parameters, together=shared)

    def before_backward(self) -> None:
        for unit in self._units:
            if unit.optimizer:
                unit.check_zeroed_whole()
                unit.not_zeroed = set(map(id, unit.parameters))

    def zero_grad(self, parameters: Iterable[torch.Tensor]) -> None:
        """Discards an optimizer's gradients once all of its parameters have been named."""
        named = set(map(id, parameters))
        for unit in self._units:
            if unit.optimizer and unit.not_zeroed:
                unit.not_zeroed -= named
                if not unit.not_zeroed:
                    unit.optimizer.zero_grad()

    def step(self, optimizer: _C.Optimizer) -> _C.StepResult | None:
        unit = next(unit for unit in self._units if unit.optimizer is optimizer)
        unit.check_zeroed_whole()
        unit.not_zeroed = set()
        self.updates += 1
        return optimizer.step_now()

    def free_orphans(self, *, together: bool) -> None:
        """Frees the units whose modules the script has deleted. `together` is collective, and covers shared ones."""
        if together:
            gc.collect()

        def is_in_use(unit: Unit) -> bool:
            return any(self._owners.get(p, True) for p in unit.parameters) or _users(unit.parameters) > unit.users

        orphans = [unit for unit in self._units if not unit.shared and not is_in_use(unit)]
        if shared := [unit for unit in self._units if together and unit.shared]:
            anywhere = self.engine.all_reduce(list(map(is_in_use, shared)), "max")
            orphans += [unit for unit, used in zip(shared, anywhere, strict=True) if not used]
        for unit in sorted(orphans, key=self._units.index, reverse=True):
            self._dissolve(unit, [])

    def _manage(self, parameters: Iterable[torch.Tensor], *, together: bool) -> None:
        for members in list(_in_units(parameters)):
            self.take_back(members, together=together)
            unit = Unit(members, shared=together)
            gradients = [(parameter.requires_grad, parameter.grad) for parameter in members]
            self.engine.manage(unit.named(), dtype=members[0].dtype, alone=not together)
            for parameter, (required, gradient) in zip(members, gradients, strict=True):
                parameter.requires_grad_(required)
                parameter.grad = None if gradient is None else gradient.to(parameter)
            self._enlist(unit)

    def _enlist(self, unit: Unit) -> None:
        unit.users = _users(unit.parameters)
        self._units.append(unit)
        self._unit_of.update((id(parameter), unit) for parameter in unit.parameters)

    def _dissolve(self, unit: Unit, kept: list[torch.Tensor]) -> None:
        values = [self.read(parameter) for parameter in kept]
        self.engine.release(unit.named())
        self._units.remove(unit)
        for parameter in unit.parameters:
            if self._unit_of.get(id(parameter)) is unit:
                del self._unit_of[id(parameter)]
        for parameter, value in zip(kept, values, strict=True):
            parameter.data = value
