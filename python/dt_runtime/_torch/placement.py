"""Which of a script's parameters the engine has, and their ways in and out.

A script moves, converts, grows and freezes its models in any order, and often on one rank alone. So parameters are
handed over in units that can be taken back, and a unit is one rank's own until `prepare` shows that all ranks have it.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.utils.weak

from dt_runtime import _C

# Taking a unit over or back holds it twice for a moment.
UNIT_BYTES = 1 << 30
# Libraries compare the addresses of parameters to find those that are tied. Saving is seen to by other means.
_UNGUARDED: dict[str, Any] = {"guard_addresses": False}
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


def set_data(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """torch's own `tensor.data = values`, which takes a trained parameter out of the engine's hands."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, values)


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
    users: int = 0
    storage_users: int = 0
    """These two are what _users() and _storage_users() gave when the engine took it."""

    # The rest is for a unit that is trained.
    optimizer: _C.Optimizer | None = None
    owner: Callable[[], torch.optim.Optimizer | None] = lambda: None
    """A weak reference to the script's optimizer."""
    fused: bool = False
    """The engine has AdamW's state for it."""
    parts: list[set[int]] = field(default_factory=list)
    """The ids of the parameters of each of the engine's models."""
    forms: dict[int, tuple[torch.dtype, torch.Size]] = field(default_factory=dict)
    state: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)
    """The engine's arrays that `optimizer.state` has been given, by their parameter's id."""

    @property
    def sharded(self) -> _C.Optimizer:
        assert self.optimizer is not None
        return self.optimizer

    def named(self) -> dict[str, torch.Tensor]:
        return {str(index): parameter for index, parameter in enumerate(self.parameters)}


def _storage_users(parameters: Iterable[torch.Tensor]) -> int:
    return sum(torch._C._storage_Use_Count(parameter.untyped_storage()._cdata) for parameter in parameters)


def _users(parameters: Sequence[torch.Tensor]) -> int:
    """Counts references from C++, as of views and of graphs that wait for backward."""
    return sum(parameter._use_count() for parameter in parameters) + _storage_users(parameters)


def _in_units(parameters: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Those that require gradients go apart, since they may soon be wanted back for an optimizer."""
    kinds: dict[tuple[torch.dtype, bool], list[torch.Tensor]] = {}
    for parameter in parameters:
        kinds.setdefault((parameter.dtype, parameter.requires_grad), []).append(parameter)
    for members in kinds.values():
        yield from in_pieces(members, UNIT_BYTES)


def _keep_gradient(parameter: torch.Tensor) -> None:
    if parameter.grad is not None:
        _C._keep_values(parameter.grad)


@contextlib.contextmanager
def _keeping_gradients(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """The engine clears `.grad` and sets `requires_grad` when it takes parameters over."""
    before = [(parameter.requires_grad, parameter.grad) for parameter in parameters]
    yield
    for parameter, (required, gradient) in zip(parameters, before, strict=True):
        parameter.requires_grad_(required)
        parameter.grad = None if gradient is None else gradient.to(parameter)


class Placement:
    def __init__(self, engine: _C.Engine) -> None:
        self.engine = engine
        self.updates = 0
        """Counts the optimizers' steps."""
        self.may_have_changed = False
        """The script has had a chance to thaw, add or move parameters since they were last looked at."""
        self._units: list[Unit] = []
        self._unit_of: dict[int, Unit] = {}
        self._owners = torch.utils.weak.WeakIdKeyDictionary()
        self._resident = torch.utils.weak.WeakIdKeyDictionary()

    def unit_of(self, parameter: torch.Tensor) -> Unit | None:
        """None also once the script has assigned to its `.data`."""
        return self._unit_of.get(id(parameter)) if _C.is_paged(parameter) else None

    def trained_unit_of(self, parameter: torch.Tensor) -> Unit | None:
        unit = self.unit_of(parameter)
        return unit if unit and unit.optimizer else None

    @property
    def trained_units(self) -> list[Unit]:
        return [unit for unit in self._units if unit.optimizer]

    @property
    def is_empty(self) -> bool:
        return not self._units

    def is_stray(self, parameter: torch.Tensor) -> bool:
        """Whether the engine could train it where it is, and does not."""
        return (
            not self.trained_unit_of(parameter)
            and is_manageable(parameter)
            and self.is_device(parameter.device)
            and parameter not in self._resident
        )

    def are_whole_parts(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Whether the engine trains some of them, and of each of its models all or none."""
        given = set(map(id, parameters))
        parts = [part for unit in self.trained_units for part in unit.parts if not part.isdisjoint(given)]
        trained = {id(parameter) for parameter in parameters if self.trained_unit_of(parameter)}
        return bool(parts) and all(part <= trained for part in parts)

    def is_in_use(self, parameters: Sequence[torch.Tensor]) -> bool:
        """Whether a view or a graph holds data that taking these back would free."""
        given = set(map(id, parameters))
        units = [unit for unit in self._units if not given.isdisjoint(map(id, unit.parameters))]
        return any(_storage_users(unit.parameters) > unit.storage_users for unit in units)

    def assign(self, parameter: torch.Tensor, values: torch.Tensor) -> bool:
        """Does `set_data(parameter, value)s` for a trained parameter whose form that keeps. Not collective."""
        form = (values.dtype, values.shape)
        unit = next((unit for unit in self._units if unit.forms.get(id(parameter)) == form), None)
        if unit is None or not is_manageable(values) or not self.is_device(values.device):
            return False
        _C._assign(unit.sharded, parameter, values)
        self._unit_of[id(parameter)] = unit
        return True

    def bring_back(self, parameter: torch.Tensor) -> bool:
        """Returns a parameter that was moved or converted to the unit that trained it, if it fits. Not collective."""
        if all(unit.forms.get(id(parameter)) != (parameter.dtype, parameter.shape) for unit in self._units):
            return False
        if self.unit_of(parameter):
            self.take_back([parameter], together=False)
        return self.assign(parameter, parameter.detach().to(self.engine.device))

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
            if self.unit_of(parameter):
                result = function(torch.empty(0, dtype=parameter.dtype, device=parameter.device))
                if (result.dtype, result.device) != (parameter.dtype, parameter.device):
                    changed.append((parameter, result))
        self.may_have_changed = True
        self.take_back([parameter for parameter, _ in changed], together=False)
        for parameter, result in changed:
            set_data(parameter, parameter.data.to(result.dtype))
            if not (self.is_device(result.device) and is_manageable(parameter)):
                set_data(parameter, parameter.data.to(result.device))
        self._manage([p for p, result in changed if self.is_device(result.device) and is_manageable(p)], together=False)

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

    def train(
        self,
        models: Sequence[Mapping[str, torch.Tensor]],
        groups: Sequence[_C.ParameterGroup],
        owner: torch.optim.Optimizer,
        fused: bool,
    ) -> None:
        """Collective. Each model has one type. A unit that had any of the parameters ends."""
        parameters = [parameter for model in models for parameter in model.values()]
        self.free_orphans(together=True)
        self.take_back(parameters, together=True)
        trained = [_C.TrainedModel(model, dtype=next(iter(model.values())).dtype, **_UNGUARDED) for model in models]
        with _keeping_gradients(parameters):
            optimizer = self.engine.prepare(trained, groups)
        _C._expose(optimizer)
        unit = Unit(parameters, self.engine.world_size > 1, optimizer=optimizer, owner=weakref.ref(owner), fused=fused)
        unit.parts = [set(map(id, model.values())) for model in models]
        unit.forms = {id(parameter): (parameter.dtype, parameter.shape) for parameter in parameters}
        self._enlist(unit)

    def keep_resident(self, parameters: Sequence[torch.Tensor], *, together: bool) -> None:
        """Makes them ordinary tensors on the device for good, for an optimizer that runs as it is."""
        self.take_back(parameters, together=together)
        for parameter in parameters:
            self._resident[parameter] = True
            set_data(parameter, parameter.data.to(self.engine.device))
            parameter.grad = None if parameter.grad is None else parameter.grad.to(parameter.device, copy=True)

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
                        _keep_gradient(parameter)
                        set_data(parameter, self.read(parameter))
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
            with _keeping_gradients(members):
                self.engine.manage(unit.named(), dtype=members[0].dtype, alone=not together, **_UNGUARDED)
            self._enlist(unit)

    def _enlist(self, unit: Unit) -> None:
        unit.users, unit.storage_users = _users(unit.parameters), _storage_users(unit.parameters)
        self._units.append(unit)
        self._unit_of.update((id(parameter), unit) for parameter in unit.parameters)

    def _dissolve(self, unit: Unit, kept: list[torch.Tensor]) -> None:
        values = [self.read(parameter) for parameter in kept]
        for parameter in kept:
            _keep_gradient(parameter)
        for arrays in unit.state.values() if kept and unit.owner() else ():
            for array in arrays.values():
                _C._keep_values(array)
        self.engine.release(unit.named())
        self._units.remove(unit)
        for parameter in unit.parameters:
            if self._unit_of.get(id(parameter)) is unit:
                del self._unit_of[id(parameter)]
        for parameter, value in zip(kept, values, strict=True):
            parameter.data = value
