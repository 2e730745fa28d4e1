"""Large tensors on the device that are no weights and live across steps, such as an average of the weights."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterator

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from dt_runtime import _C
from dt_runtime._torch.parts import is_plain
from dt_runtime._torch.placement import Placement

# They are paged once they take this part of the GPU together.
_SHARE_OF_BUDGET = 8
# A tensor is large from this part of a bucket on.
_SHARE_OF_BUCKET = 512


def live_tensors() -> Iterator[torch.Tensor]:
    return (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))


class LooseTensors:
    """Nothing can be paged from inside an allocation, where an operator may be using it. So it is done beforehand."""

    def __init__(self, placement: Placement, kept_resident: Callable[[], Collection[int]]) -> None:
        """`kept_resident` gives the ids of the tensors that must keep their addresses."""
        self._placement = placement
        self._kept_resident = kept_resident
        config = placement.engine.config
        is_wanted = placement.engine.device.type != "cpu" and config.offload_param_device != "none"
        self.most_bytes = (config.device_memory or 0) // _SHARE_OF_BUDGET if is_wanted else 0
        self.least_bytes = (config.bucket_size or 0) // _SHARE_OF_BUCKET
        self._copies: dict[StorageWeakRef, int] = {}
        self._copied_bytes = 0
        self._survivors: list[weakref.ref[torch.Tensor]] = []
        self._seen_bytes = 0

    def note_copy(self, tensor: torch.Tensor) -> None:
        """It has just been uploaded, or copied from a weight. A whole model's worth may follow before any step."""
        if self._copied_bytes > self.most_bytes:
            self._copies = {storage: size for storage, size in self._copies.items() if not storage.expired()}
            if sum(self._copies.values()) > self.most_bytes:
                storages = {storage.cdata for storage in self._copies}
                self._page([each for each in live_tensors() if _C._storage_id(each) in storages])
                self._copies = {}
            self._copied_bytes = sum(self._copies.values())
        self._copies[StorageWeakRef.from_weakref(_C._weak_storage(tensor))] = tensor.nbytes
        self._copied_bytes += tensor.nbytes

    def after_step(self) -> None:
        """Pages what has outlived a whole step. Looking takes a while, so it waits until their bytes have doubled."""
        if self._survivors:
            alive = [tensor for each in self._survivors if (tensor := each()) is not None]
            self._survivors = []
            if sum(tensor.nbytes for tensor in alive) > self.most_bytes:
                self._page(alive)
        loose_bytes = _C._loose_bytes(self._placement.engine) if self.most_bytes else 0
        self._seen_bytes = min(self._seen_bytes, loose_bytes)
        if loose_bytes > max(self.most_bytes, 2 * self._seen_bytes):
            self._seen_bytes = loose_bytes
            self._survivors = [weakref.ref(tensor) for tensor in live_tensors() if self._is_loose(tensor)]

    def _is_loose(self, tensor: torch.Tensor) -> bool:
        return (
            type(tensor) is torch.Tensor
            and is_plain(tensor)
            and self._placement.is_device(tensor.device)
            and not (tensor.requires_grad or tensor.is_inference() or _C.is_paged(tensor))
            and tensor.nbytes >= self.least_bytes
            and _C._is_sole_owner(tensor)
        )

    def _page(self, tensors: list[torch.Tensor]) -> None:
        resident = self._kept_resident()
        self._placement.frozen.manage(
            [t for t in tensors if self._is_loose(t) and id(t) not in resident], together=False
        )
