"""Keeps tensors on the host while they are not in use."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, UntypedStorage


class Offload:
    """Empties and refills the tensors' storages, so that every view of them and reference to them stays good."""

    def __init__(self, tensors: Callable[[], Iterable[Tensor]], enabled: bool, change: bool) -> None:
        """`tensors` is asked anew each time, as Adam's appear at its first step. They may `change` while in use."""
        self._tensors, self._change = tensors if enabled else list, change
        self._copies: dict[UntypedStorage, UntypedStorage] = {}
        self._to_host()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        for storage, copy in self._copies.items():
            storage.resize_(copy.nbytes())
            storage.copy_(copy, non_blocking=True)
        try:
            yield
        finally:
            self._to_host()

    def _to_host(self) -> None:
        for storage in {tensor.untyped_storage() for tensor in self._tensors()}:
            is_new = storage not in self._copies
            if is_new:
                room = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=storage.device.type == "cuda")
                self._copies[storage] = room.untyped_storage()
            if is_new or self._change:
                self._copies[storage].copy_(storage, non_blocking=True)  # whatever reuses the memory queues behind it
            storage.resize_(0)
