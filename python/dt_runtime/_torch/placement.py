"""Which of a script's parameters the engine has, and their ways in and out.

A script moves, converts, grows and freezes its models in any order, and often on one rank alone. So parameters are
handed over in units that can be taken back, and a unit is one rank's own until `prepare` shows that all ranks have it.
"""

import contextlib
import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.utils.weak

from dt_runtime import _C
from dt_runtime._torch import mapped
from dt_runtime._torch.frozen import FrozenTensors
from dt_runtime._torch.parts import alias_of, is_float8, is_plain, is_trainable, parts_of, set_data

_TIED_BY_DATA = (
    "two trained parameters cannot share their memory under dt. To tie them, register one parameter under both names, "
    "as in `b.weight = a.weight`. To copy values, call `copy_`."
)


@dataclass(eq=False)
class Unit:
    """The parameters of one of the engine's optimizers."""

    parameters: list[torch.Tensor]
    sharded: _C.Optimizer
    owner: Callable[[], torch.optim.Optimizer | None]
    """A weak reference to the script's optimizer."""
    fused: bool
    """The engine has AdamW's state for it."""
    parts: list[set[int]]
    """The ids of the parameters of each of the engine's models."""
    forms: dict[int, tuple[torch.dtype, torch.Size]]
    users: int
    storage_users: int
    """These two are what _users() and _storage_users() gave when the engine took it."""
    state: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)
    """The engine's arrays that `optimizer.state` has been given, by their parameter's id."""


def _storage_users(parameters: Iterable[torch.Tensor]) -> int:
    return sum(torch._C._storage_Use_Count(parameter.untyped_storage()._cdata) for parameter in parameters)


def _users(parameters: Sequence[torch.Tensor]) -> int:
    """Counts references from C++, as of views and of graphs that wait for backward."""
    return sum(parameter._use_count() for parameter in parameters) + _storage_users(parameters)


def _references(tensors: list[torch.Tensor]) -> Iterator[int]:
    return map(sys.getrefcount, tensors)


def _idle_references() -> int:
    """What _references() gives for a tensor that only its list and C++ hold."""
    tensors = [torch.zeros(1, device="cpu")]
    view = tensors[0][:]
    count = next(_references(tensors))
    del view
    return count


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
        self.frozen = FrozenTensors(engine)
        self.read = self.frozen.read
        self.updates = 0
        """Counts the optimizers' steps."""
        self.on_change: Callable[[], None] = lambda: None
        """Is told when the script has had a chance to thaw, add or move parameters."""
        self.trained_units: list[Unit] = []
        self._unit_of: dict[int, Unit] = {}
        self._resident = torch.utils.weak.WeakIdKeyDictionary()
        self._idle_references = _idle_references()

    @property
    def engine(self) -> _C.Engine:
        return self.frozen.engine

    def trained_unit_of(self, parameter: torch.Tensor) -> Unit | None:
        """None also once the script has assigned to its `.data`."""
        unit = self._unit_of.get(id(parameter))
        return unit if unit and _C.is_paged(parameter) else None

    def has(self, tensor: torch.Tensor) -> bool:
        return bool(self.trained_unit_of(tensor) or self.frozen.unit_of(tensor))

    @property
    def is_empty(self) -> bool:
        return not self.trained_units and not self.frozen.units

    def is_stray(self, parameter: torch.Tensor) -> bool:
        """Whether the engine could train it where it is, and does not."""
        return (
            not self.trained_unit_of(parameter)
            and is_trainable(parameter)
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
        units = [unit for unit in self.trained_units if not given.isdisjoint(map(id, unit.parameters))]
        return any(_storage_users(unit.parameters) > unit.storage_users for unit in units) or any(
            unit and unit.has_views for unit in set(map(self.frozen.unit_of, parameters))
        )

    def assign(self, parameter: torch.Tensor, values: torch.Tensor) -> bool:
        """Does `parameter.data = values` for a trained parameter whose form that keeps. Not collective."""
        form = (values.dtype, values.shape)
        unit = next((unit for unit in self.trained_units if unit.forms.get(id(parameter)) == form), None)
        if unit is None or not is_trainable(values) or not self.is_device(values.device):
            return False
        if _C.is_paged(values) and _C._storage_id(values) != _C._storage_id(parameter):
            others = (other for each in self.trained_units for other in each.parameters)
            if _C._storage_id(values) in map(_C._storage_id, others):
                raise _C.InputError(_TIED_BY_DATA)
        _C._assign(unit.sharded, parameter, values)
        self._unit_of[id(parameter)] = unit
        return True

    def bring_back(self, parameter: torch.Tensor) -> bool:
        """Returns a parameter that was moved or converted to the unit that trained it, if it fits. Not collective."""
        if all(unit.forms.get(id(parameter)) != (parameter.dtype, parameter.shape) for unit in self.trained_units):
            return False
        self.detach([parameter])
        return self.assign(parameter, parameter.detach().to(self.engine.device))

    def is_device(self, device: torch.device) -> bool:
        own = self.engine.device
        return device.type == own.type and (device.index is None or own.index in (None, device.index))

    def convert(self, module: torch.nn.Module, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """Does to the engine's parameters what `function` would do to their type and device. Not collective."""
        changed = []
        for parameter in module.parameters():
            if parameter.requires_grad:
                self.on_change()
            if is_plain(parameter) and self.has(parameter):
                result = function(torch.empty(0, dtype=parameter.dtype, device=parameter.device))
                stays = result.device == parameter.device
                if stays and result.dtype == parameter.dtype:
                    continue
                if not (stays and self.frozen.unit_of(parameter) and self.frozen.recast(parameter, result.dtype)):
                    changed.append((parameter, result))
        self.detach([parameter for parameter, _ in changed])
        for parameter, result in changed:
            set_data(parameter, mapped.on_host(parameter, result.dtype))
            if not (self.is_device(result.device) and self.wants(parameter)):
                set_data(parameter, parameter.data.to(result.device))
        if arriving := [p for p, result in changed if self.is_device(result.device) and self.wants(p)]:
            self.frozen.manage(arriving, together=False)

    def wants(self, parameter: torch.Tensor) -> bool:
        """Whether a plain tensor is to be paged if it comes to the device."""
        if not is_plain(parameter) or parameter in self._resident or not self._is_free(parameter):
            return False
        return is_trainable(parameter) or is_float8(parameter.dtype) or not parameter.requires_grad

    def _is_free(self, tensor: torch.Tensor) -> bool:
        return not _C.is_paged(tensor) or (_C._original_of(tensor) is not None and not self.has(tensor))

    def wanted_parts(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """The bytes of those that are subclasses, as far as they are on the device and not paged yet."""
        parts = (part for parameter in parameters if not is_plain(parameter) for part in parts_of(parameter))
        return [part for part in parts if self.is_device(alias_of(part).device) and self._is_free(part)]

    def copy(self, parameter: torch.Tensor) -> torch.nn.Parameter:
        """A managed parameter of this rank's own, with the same values."""
        self.free_orphans(together=False)
        result = torch.nn.Parameter(self.read(parameter), parameter.requires_grad)
        self.frozen.manage([result], together=False)
        return result

    def adopt(self, module: torch.nn.Module, *, together: bool) -> None:
        """Manages the module's plain parameters. `together` is collective: all ranks then share rank 0's values."""
        self.free_orphans(together=together)
        parameters = list(filter(is_plain, module.parameters()))
        if not together or self.engine.world_size == 1:
            self.frozen.manage(filter(self.wants, parameters), together=False)
        else:
            own = [p for p in parameters if self.wants(p) or ((unit := self.frozen.unit_of(p)) and not unit.shared)]
            self.frozen.detach(own)
            self.frozen.manage(own, together=True)
        for unit in filter(None, map(self.frozen.unit_of, parameters if together else ())):
            unit.is_prepared = True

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
        self.take_back(parameters)
        # Libraries compare the addresses of parameters to find those that are tied. Saving is seen to by other means.
        trained = [
            _C.TrainedModel(model, dtype=next(iter(model.values())).dtype, guard_addresses=False) for model in models
        ]
        with _keeping_gradients(parameters):
            optimizer = self.engine.prepare(trained, groups)
        _C._expose(optimizer)
        parts = [set(map(id, model.values())) for model in models]
        forms = {id(parameter): (parameter.dtype, parameter.shape) for parameter in parameters}
        unit = Unit(
            parameters,
            optimizer,
            weakref.ref(owner),
            fused,
            parts,
            forms,
            _users(parameters),
            _storage_users(parameters),
        )
        self.trained_units.append(unit)
        self._unit_of.update((id(parameter), unit) for parameter in parameters)

    def keep_resident(self, parameters: Sequence[torch.Tensor], *, together: bool) -> None:
        """Makes them ordinary tensors on the device for good, for an optimizer that runs as it is."""
        (self.take_back if together else self.detach)(parameters)
        for parameter in parameters:
            self._resident[parameter] = True
            set_data(parameter, parameter.data.to(self.engine.device, copy=_C.is_paged(parameter)))
            if (gradient := parameter.grad) is not None:  # The script may hold it, so it stays the same tensor.
                set_data(gradient, gradient.data.to(parameter.device, copy=_C.is_paged(gradient)))

    def detach(self, parameters: Sequence[torch.Tensor]) -> None:
        """Those that the engine had become ordinary tensors on the CPU, on this rank alone."""
        self.frozen.detach(parameters)
        if self.engine.world_size == 1:
            self._end_training_of(parameters)
        for parameter in filter(self.trained_unit_of, parameters):
            _keep_gradient(parameter)
            set_data(parameter, self.read(parameter))
            del self._unit_of[id(parameter)]

    def take_back(self, parameters: Sequence[torch.Tensor]) -> None:
        """Collective. Does the same on all ranks. The rest of their units stays managed."""
        storages = {id(p): _C._storage_id(p) for p in parameters if self.frozen.unit_of(p)}
        if len(set(storages.values())) < len(storages):
            raise _C.InputError(_TIED_BY_DATA)
        self.frozen.give_up(parameters)
        self._end_training_of(parameters)

    def _end_training_of(self, parameters: Sequence[torch.Tensor]) -> None:
        leaving = set(map(id, parameters))
        # The newest first, as the engine finds them. A parameter whose data was replaced is still listed by its unit.
        for unit in self.trained_units[::-1]:
            if not leaving.isdisjoint(unit.forms):
                attached = [parameter for parameter in unit.parameters if self.trained_unit_of(parameter) is unit]
                self._dissolve(unit, attached)
                self.frozen.manage([p for p in attached if id(p) not in leaving], together=self.engine.world_size > 1)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Collective, before anything is trained. The engine has no parameter for the while."""
        units = self.frozen.end_all()
        yield
        for shared, tensors in units:
            self.frozen.manage(tensors, together=shared)

    @property
    def has_shared_orphans(self) -> bool:
        return any(unit.shared and unit.is_orphan for unit in self.frozen.units)

    def free_orphans(self, *, together: bool) -> None:
        """Frees the units that the script has deleted. `together` is collective, and covers those of all ranks."""
        if together:
            gc.collect()
        self.frozen.free_orphans(together=together)
        if self.trained_units and (together or self.engine.world_size == 1):
            used: list[float] = [not self._is_orphan(unit) for unit in self.trained_units]
            used = self.engine.all_reduce(used, "max") if together else used
            for unit in [unit for unit, is_used in zip(self.trained_units, used, strict=True) if not is_used][::-1]:
                self._dissolve(unit, [])

    def _is_orphan(self, unit: Unit) -> bool:
        if unit.owner() is not None:
            return False
        listings = Counter(key for each in self.trained_units for key in each.forms)
        counts = zip(map(id, unit.parameters), _references(unit.parameters), strict=True)
        is_held = any(count >= self._idle_references + listings[key] for key, count in counts)
        return not is_held and _users(unit.parameters) <= unit.users

    def _dissolve(self, unit: Unit, kept: list[torch.Tensor]) -> None:
        values = [self.read(parameter) for parameter in kept]
        for parameter in kept:
            _keep_gradient(parameter)
        for arrays in unit.state.values() if unit.owner() else ():
            for array in arrays.values():
                _C._keep_values(array)
        self.engine.release({str(index): parameter for index, parameter in enumerate(unit.parameters)})
        self.trained_units.remove(unit)
        for parameter in unit.parameters:
            if self._unit_of.get(id(parameter)) is unit:
                del self._unit_of[id(parameter)]
        for parameter, value in zip(kept, values, strict=True):
            set_data(parameter, value)
