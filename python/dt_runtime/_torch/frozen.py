"""The tensors that the engine pages and does not train: frozen weights, their quantised bytes, and loose tensors.

The engine is given an alias of each, its handle, with which the script's tensor then shares a paged storage. So a unit
is in use for exactly as long as anything else has one of its storages.
"""

import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from dt_runtime import _C
from dt_runtime._torch import mapped
from dt_runtime._torch.parts import alias_of, is_float8, set_data

# Taking a unit over or back holds it twice for a moment, unless it is in files.
UNIT_BYTES = 1 << 30
# Units of up to this many tensors come from a model that was converted layer by layer, and are merged.
_MOST_IN_A_LAYER = 4
_CPU = torch.device("cpu")


def in_pieces(tensors: Iterable[torch.Tensor], least_bytes: int) -> Iterator[list[torch.Tensor]]:
    """Runs of consecutive tensors, each just long enough to have that size. The last may be smaller."""
    piece: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        piece.append(tensor)
        size += alias_of(tensor).nbytes
        if size >= least_bytes:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


@dataclass(eq=False)
class Entry:
    handle: torch.Tensor
    tensors: list[weakref.ref[torch.Tensor]]
    source: tuple[_C.Weights, str] | None = None
    """Where in a file its values came from."""
    idle_users: int = 0

    @property
    def users(self) -> int:
        return _C._storage_users(self.handle) - self.idle_users

    def attached(self) -> list[torch.Tensor]:
        alive = (tensor for each in self.tensors if (tensor := each()) is not None)
        return [tensor for tensor in alive if _storage_behind(tensor) == _C._storage_id(self.handle)]


@dataclass(eq=False)
class FrozenUnit:
    """What one call gave the engine."""

    entries: list[Entry]
    shared: bool
    """The other ranks have it too, so ending it is collective."""
    in_page_cache: bool
    born: int
    is_prepared: bool = field(default=False, init=False)

    def named(self) -> dict[str, torch.Tensor]:
        return {str(index): entry.handle for index, entry in enumerate(self.entries)}

    def attached(self) -> list[torch.Tensor]:
        return [tensor for entry in self.entries for tensor in entry.attached()]

    @property
    def is_orphan(self) -> bool:
        return not any(entry.users for entry in self.entries)

    @property
    def has_views(self) -> bool:
        """Whether a view or a graph holds data that ending it would free."""
        return any(entry.users > len(entry.attached()) for entry in self.entries)


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _storage_behind(tensor: torch.Tensor) -> int:
    """A float8 weight that is widened for a forward still belongs to its unit."""
    original = None if _C._writes_to(tensor) else _C._original_of(tensor)
    return _C._storage_id(tensor if original is None else original)


class FrozenTensors:
    def __init__(self, engine: _C.Engine) -> None:
        self.engine = engine
        self.units: list[FrozenUnit] = []
        self._by_storage: dict[int, tuple[FrozenUnit, Entry]] = {}
        self._steps = 0

    def unit_of(self, tensor: torch.Tensor) -> FrozenUnit | None:
        found = self._by_storage.get(_storage_behind(tensor)) if _C.is_paged(tensor) else None
        return found[0] if found else None

    def read(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A copy on the CPU of any tensor, paged or not. One rank may call it alone."""
        alias = alias_of(tensor)
        return self.engine.weights({"value": alias}, dtype or alias.dtype)["value"]

    def on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values of one of a unit's tensors on the CPU, which are still in their file if they were."""
        entry = self._by_storage[_storage_behind(tensor)][1]
        alias = alias_of(tensor)
        is_as_loaded = _C._storage_id(alias) == _C._storage_id(entry.handle) and not _C._writes_to(entry.handle)
        if entry.source and is_as_loaded and _form(alias) == _form(entry.handle):
            original = _C._map_again(*entry.source)
            if original is not None:
                return mapped.stand_in(original, alias.dtype, _CPU)
        return self.read(alias)

    def recast(self, tensor: torch.Tensor, dtype: torch.dtype) -> bool:
        """Widens a float8 weight or narrows it again at no cost, as layerwise casting does in every forward."""
        handle = self._by_storage[_storage_behind(tensor)][1].handle
        if not is_float8(handle.dtype) or _form(handle)[1:] != _form(tensor)[1:]:
            return False
        if dtype != handle.dtype and is_float8(dtype):
            return False
        set_data(tensor, handle if dtype == handle.dtype else _C._lazy_copy(handle, dtype, handle.device))
        return True

    def manage(self, tensors: Iterable[torch.Tensor], *, together: bool, pinned: bool = False) -> None:
        """`together` is collective, and gives all ranks rank 0's values. Otherwise what is in files stays there, unless
        it is to be `pinned` as far as host memory goes."""
        tensors = list({id(tensor): tensor for tensor in tensors}.values())
        found = mapped.find(tensors)
        names = found.keys()
        if together:  # Each rank reads for itself only where all would read the same.
            digest = zlib.crc32(b"".join(name.encode() + found._origin(name) for name in names))
            highest, negated_lowest = self.engine.all_reduce([digest, -digest], "max")
            names = names if highest == -negated_lowest else []
        in_files = set(map(int, names))
        # Those that require gradients go apart, since they may soon be wanted back for an optimizer.
        kinds: dict[tuple[bool, torch.dtype, bool], list[torch.Tensor]] = {}
        for index, tensor in enumerate(tensors):
            kinds.setdefault((index in in_files, alias_of(tensor).dtype, tensor.requires_grad), []).append(tensor)
        for (is_in_files, _, _), members in kinds.items():
            for piece in [members] if is_in_files else in_pieces(members, UNIT_BYTES):
                self._make_unit(piece, together=together, in_files=is_in_files, pinned=pinned)

    def _make_unit(self, tensors: list[torch.Tensor], *, together: bool, in_files: bool, pinned: bool) -> None:
        entries: dict[object, Entry] = {}
        for tensor in tensors:
            alias = alias_of(tensor)
            place = (_C._storage_id(alias), _form(alias))
            entry = entries.setdefault(place, Entry(alias, []))
            entry.tensors.append(weakref.ref(tensor))
        alone = not (together or pinned)
        unit = FrozenUnit(list(entries.values()), together, in_page_cache=in_files and alone, born=self._steps)
        handles = [entry.handle for entry in unit.entries]
        weights = mapped.find(handles) if in_files else None
        # Libraries compare the addresses of parameters to find those that are tied. Saving is seen to by other means.
        self.engine.manage(unit.named(), weights=weights, dtype=handles[0].dtype, alone=alone, guard_addresses=False)
        self.units.append(unit)
        for index, entry in enumerate(unit.entries):
            entry.source = None if weights is None else (weights, str(index))
            entry.handle.untyped_storage()  # Its Python object counts as a user from when it is first made.
            entry.idle_users = _C._storage_users(entry.handle)
            self._by_storage[_C._storage_id(entry.handle)] = unit, entry
            for tensor in (alive for each in entry.tensors if (alive := each()) is not None):
                set_data(tensor, entry.handle)
                if tensor.is_leaf and tensor.grad is not None:
                    tensor.grad = tensor.grad.to(tensor)

    def detach(self, tensors: Iterable[torch.Tensor]) -> None:
        """Makes them ordinary tensors on the CPU, on this rank alone."""
        units: dict[FrozenUnit, None] = {}
        for tensor in tensors:
            if unit := self.unit_of(tensor):
                units[unit] = None
                set_data(tensor, self.on_host(tensor))
        for unit in units:
            if not unit.shared and unit.is_orphan:
                self._end(unit)

    def give_up(self, tensors: Sequence[torch.Tensor]) -> None:
        """Collective. Does the same, and ends their units, so that an older view of one raises and is not stale."""
        leaving = set(map(id, tensors))
        units = set(map(self.unit_of, tensors))
        for unit in self.units[::-1]:
            if unit in units or any(id(each()) in leaving for entry in unit.entries for each in entry.tensors):
                self.detach(tensor for tensor in tensors if self.unit_of(tensor) is unit)
                if unit in self.units:
                    self._renew(unit)

    def end_all(self) -> list[tuple[bool, list[torch.Tensor]]]:
        """Collective. Returns each unit's tensors, and whether the ranks shared them."""
        return [(unit.shared, self._dissolve(unit)) for unit in self.units[:]]

    def free_orphans(self, *, together: bool) -> None:
        orphans = [unit for unit in self.units if not unit.shared and unit.is_orphan]
        if shared := [unit for unit in self.units if together and unit.shared]:
            anywhere = self.engine.all_reduce([not unit.is_orphan for unit in shared], "max")
            orphans += [unit for unit, used in zip(shared, anywhere, strict=True) if not used]
        for unit in orphans:
            self._end(unit)

    def after_step(self) -> None:
        """Now it is known which models stay, and how much of the host a step leaves for them."""
        self._steps += 1
        is_alone = self.engine.world_size == 1 and self.engine.config.offload_param_device != "none"
        staying = [unit for unit in self.units if unit.born == 0 or unit.born < self._steps - 1]
        due = [unit for unit in staying if is_alone and unit.in_page_cache and not unit.has_views]
        due.sort(key=lambda unit: (not unit.is_prepared, -sum(entry.handle.nbytes for entry in unit.entries)))
        layers = [unit for unit in due if len(unit.entries) <= _MOST_IN_A_LAYER]
        for group in [layers, *([unit] for unit in due if unit not in layers)] if due else ():
            self.manage([tensor for unit in group for tensor in self._dissolve(unit)], together=False, pinned=True)
        if self._steps.bit_count() == 1:
            for unit in [unit for unit in staying if unit in self.units and not unit.shared]:
                unused = sum(entry.handle.nbytes for entry in unit.entries if not entry.users)
                if 4 * unused > sum(entry.handle.nbytes for entry in unit.entries) and not unit.has_views:
                    self._renew(unit)

    def _renew(self, unit: FrozenUnit) -> None:
        self.manage(self._dissolve(unit), together=unit.shared)

    def _dissolve(self, unit: FrozenUnit) -> list[torch.Tensor]:
        tensors = []
        for entry in unit.entries:
            attached = entry.attached()
            values = {_form(tensor): self.on_host(tensor) for tensor in attached}  # Aliases stay aliases.
            for tensor in attached:
                set_data(tensor, values[_form(tensor)])
            tensors += attached
        self._end(unit)
        return tensors

    def _end(self, unit: FrozenUnit) -> None:
        self.engine.release(unit.named())
        self.units.remove(unit)
        for entry in unit.entries:
            del self._by_storage[_C._storage_id(entry.handle)]
