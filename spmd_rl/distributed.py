"""The ranks of a run, and the few exchanges between them that Megatron and vLLM do not make."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from spmd_rl.errors import UsageError

# A rank waits this long for the others, whose rollouts may be much longer than its own.
TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Mesh:
    """This rank's place. Tensor-parallel ranks are neighbours, as both Megatron and vLLM arrange them."""

    rank: int
    size: int
    tp: int
    device: torch.device
    host_group: dist.ProcessGroup  # all ranks, on gloo

    @property
    def dp(self) -> int:
        return self.size // self.tp

    @property
    def dp_rank(self) -> int:
        return self.rank // self.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    def barrier(self) -> None:
        """Collective."""
        dist.barrier(self.host_group)

    def gather_objects[T](self, value: T) -> list[T]:
        """Collective. Every rank's small Python value, in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def concatenate[A: NDArray[Any]](self, values: A) -> A:
        """Collective. Every rank's array, joined along the first dimension in rank order."""
        lengths = self.gather_objects(len(values))
        padded = torch.from_numpy(np.zeros((max(lengths), *values.shape[1:]), values.dtype))
        padded.numpy()[: len(values)] = values
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, self.host_group)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)]).numpy()  # type: ignore[return-value]


def data_parallel_size(tp: int) -> int:
    """What is left of the launched ranks after tensor parallelism."""
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks % tp:
        raise UsageError(f"--parallel.tp {tp} does not divide the number of ranks, {ranks}")
    return ranks // tp


@contextlib.contextmanager
def join(tp: int = 1) -> Iterator[Mesh]:
    """Collective. Join the ranks that torchrun started, or be the only rank of a plain `python` process."""
    data_parallel_size(tp)
    for name, value in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1")):
        os.environ.setdefault(name, value)  # vLLM reads them too
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        if device.index >= torch.cuda.device_count():
            raise UsageError(f"this node has more ranks (--nproc-per-node) than GPUs ({torch.cuda.device_count()})")
        torch.cuda.set_device(device)
    store = dist.HashStore() if size == 1 else None
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    yield Mesh(rank, size, tp, device, dist.new_group(backend="gloo", timeout=TIMEOUT))
    # Not after a failure: the other ranks would see a lost connection before this one has said why.
    dist.destroy_process_group()
