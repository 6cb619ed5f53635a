"""Keeps tensors in the host's memory, pinned, so that the device copies them by itself and at the link's full speed."""

import contextlib
import mmap
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.system.forks import own_cores


def allocate_pinned(size: int, device: torch.device) -> Tensor:
    """Return `size` zero bytes of pinned memory. torch's own allocator would round the size up to a power of 2."""
    # Memory is pinned by the page, and no such page may hold anything else.
    pages = np.zeros(size + 2 * mmap.PAGESIZE, np.uint8)
    page_start = -pages.ctypes.data % mmap.PAGESIZE
    memory = pages[page_start : page_start + size]
    if device.type == "cuda" and size:
        _touch_pages(memory)
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(memory.ctypes.data, size, 0))
        unpin = weakref.finalize(pages, runtime.cudaHostUnregister, memory.ctypes.data)
        unpin.atexit = False
    return torch.from_numpy(memory)


def _touch_pages(memory: NDArray[np.uint8]) -> None:
    """Have the system provide and clear the pages on all cores. Pinning would have it do so on one."""
    cores = own_cores()
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(lambda part: part.fill(0), np.array_split(memory[:: mmap.PAGESIZE], cores)))


class Offload:
    """Moves tensors that never change to the host. It empties and refills their storages, so all views stay valid."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device) -> None:
        storages = list(dict.fromkeys(tensor.untyped_storage() for tensor in tensors))
        sizes = [storage.nbytes() for storage in storages]
        host_copies = allocate_pinned(sum(sizes), device).split(sizes)
        self._host_copies = dict(zip(storages, host_copies, strict=True))
        for storage, host_copy in self._host_copies.items():
            host_copy.copy_(_as_bytes(storage))
            storage.resize_(0)

    @contextlib.contextmanager
    def on_device(self) -> Iterator[None]:
        """Bring the tensors back to the device for a while."""
        try:
            for storage, host_copy in self._host_copies.items():
                storage.resize_(len(host_copy))
                _as_bytes(storage).copy_(host_copy, non_blocking=True)
            yield
        finally:
            for storage in self._host_copies:
                storage.resize_(0)  # whatever reuses the memory queues behind the work on it


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
