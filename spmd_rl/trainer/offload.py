"""Keeps tensors in the host's memory, pinned, so that the device copies them by itself and at the link's full speed."""

import contextlib
import mmap
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor


def pinned(size: int, device: torch.device) -> Tensor:
    """That many zero bytes. torch's own pinned allocator would round the size up to a power of 2."""
    pages = np.zeros(size + 2 * mmap.PAGESIZE, np.uint8)  # none of those that are pinned may hold anything else
    room = pages[-pages.ctypes.data % mmap.PAGESIZE :][:size]
    if device.type == "cuda" and size:
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(room.ctypes.data, size, 0))
        weakref.finalize(pages, runtime.cudaHostUnregister, room.ctypes.data).atexit = False
    return torch.from_numpy(room)


class Offload:
    """For tensors that never change. It empties and refills their storages, so that every view of them stays good."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        storages = list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))
        rooms = pinned(sum(sizes := [storage.nbytes() for storage in storages]), device).split(sizes)
        self._copies = dict(zip(storages, rooms, strict=True))
        for storage, copy in self._copies.items():
            copy.copy_(_bytes_of(storage))
            storage.resize_(0)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        try:
            for storage, copy in self._copies.items():
                storage.resize_(len(copy))
                _bytes_of(storage).copy_(copy, non_blocking=True)
            yield
        finally:
            for storage in self._copies:
                storage.resize_(0)  # whatever reuses the memory queues behind the work on it


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
