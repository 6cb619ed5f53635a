"""In a rehearsal, torch's process groups stand in for ranks that are absent.

Every exchange returns at once with the right shapes, and is counted. The values that it returns mean nothing.
torch's own `fake` backend would not do: it overwrites the weights, which the optimizer gathers in place.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import cast
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from spmd_rl.system.mirror import Kind, Ledger

_BACKEND = "mirror"


@contextlib.contextmanager
def applied(ledger: Ledger) -> Iterator[None]:
    """Within this context every new group is mirrored, whichever backend a library asks for."""
    make_any_group = dist.new_group

    def new_group(ranks: list[int] | None = None, *_: object, **__: object) -> dist.ProcessGroup:
        group = make_any_group(ranks, backend=_BACKEND)
        if isinstance(group, _MirrorGroup):  # and not the mark of a group that lacks this rank
            group.ledger = ledger
        return cast(dist.ProcessGroup, group)

    with patch.object(dist, "new_group", new_group), patch.object(dist, "batch_isend_irecv", _one_by_one):
        yield


def start_world(rank: int, size: int, ledger: Ledger) -> None:
    """Start torch.distributed as one of `size` ranks."""
    _register_backend()
    dist.init_process_group(_BACKEND, store=dist.HashStore(), rank=rank, world_size=size)
    cast(_MirrorGroup, dist.group.WORLD).ledger = ledger


class _MirrorGroup(dist.ProcessGroup):
    """A reduction leaves the values as they are, and a gather repeats them. torch calls these methods by name."""

    ledger: Ledger
    _name: str

    # torch keeps a group's name in its backend, and this one has none.
    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> str:  # type: ignore[override]
        return self._name

    def _finish(self, kind: Kind, tensors: list[Tensor]) -> dist.Work:
        self.ledger.count(kind, self, sum(tensor.nbytes for tensor in tensors))
        return _finished_work()

    def barrier(self, *_: object, **__: object) -> dist.Work:
        return self._finish("barrier", [])

    def broadcast(self, tensors: list[Tensor], *_: object) -> dist.Work:  # type: ignore[override]
        return self._finish("broadcast", tensors)

    def allreduce(self, tensors: list[Tensor], *_: object) -> dist.Work:  # type: ignore[override]
        return self._finish("all_reduce", tensors)

    def scatter(self, outputs: list[Tensor], parts: list[list[Tensor]], *_: object) -> dist.Work:  # type: ignore[override]
        outputs[0].data.copy_(parts[0][self.rank()].data)
        return self._finish("broadcast", parts[0])

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], *_: object) -> dist.Work:  # type: ignore[override]
        for output in outputs[0]:
            output.data.copy_(inputs[0].data)
        return self._finish("all_gather", outputs[0])

    def all_gather_single(self, output: Tensor, part: Tensor, *_: object) -> dist.Work:
        return self.all_gather_single_coalesced([output], [part])

    def all_gather_single_coalesced(self, outputs: list[Tensor], parts: list[Tensor], *_: object) -> dist.Work:
        for output, part in zip(outputs, parts, strict=True):
            # A gather in place is of the weights, whose other slices must stay.
            if output.untyped_storage().data_ptr() != part.untyped_storage().data_ptr():
                output.data.view(self.size(), part.numel()).copy_(part.data.reshape(1, part.numel()))
        return self._finish("all_gather", outputs)

    def reduce_scatter(self, outputs: list[Tensor], parts: list[list[Tensor]], *_: object) -> dist.Work:  # type: ignore[override]
        outputs[0].data.copy_(parts[0][self.rank()].data)
        return self._finish("reduce_scatter", parts[0])

    def reduce_scatter_single(self, output: Tensor, complete: Tensor, *_: object) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [complete])

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], *_: object) -> dist.Work:
        for output, complete in zip(outputs, inputs, strict=True):
            output.data.copy_(complete.data.reshape(self.size(), *output.shape)[self.rank()])
        return self._finish("reduce_scatter", inputs)

    def all_to_all_single(self, output: Tensor, rows: Tensor, *_: object) -> dist.Work:
        """Repeat the rows until the output is full. The longer of the two directions takes the time."""
        if len(rows):
            for part in output.data.split(len(rows)):
                part.copy_(rows.data[: len(part)])
        else:
            output.data.zero_()
        return self._finish("all_to_all", [max(output, rows, key=len)])

    def send(self, tensors: list[Tensor], *_: object) -> dist.Work:
        return self._finish("send", tensors)

    def recv(self, tensors: list[Tensor], *_: object) -> dist.Work:
        """Pipeline stages send a shape and then a tensor. So what arrives has one element, which is 1."""
        for tensor in tensors:
            tensor.data.fill_(1)
        return _finished_work()


def _finished_work() -> dist.Work:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result([])
    return torch._C._distributed_c10d._create_work_from_future(future)


@functools.cache
def _register_backend() -> None:
    def make_group(_store: dist.Store, rank: int, size: int, _timeout: object) -> _MirrorGroup:
        return _MirrorGroup(rank, size)  # type: ignore[call-arg]

    dist.Backend.register_backend(_BACKEND, make_group, devices=["cpu", "cuda"])


def _one_by_one(operations: list[dist.P2POp]) -> list[dist.Work | None]:
    """torch's own function asks for the group's backend, which one that is written in Python lacks."""
    return [operation.op(operation.tensor, operation.peer, operation.group) for operation in operations]
