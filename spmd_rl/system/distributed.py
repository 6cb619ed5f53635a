"""The ranks of a run, and the few exchanges between them that Megatron and vLLM do not make."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from spmd_rl.config import ParallelConfig
from spmd_rl.errors import RunError, SharedError, UsageError


@dataclass(frozen=True)
class Mesh:
    """This rank's place. Ranks count through TP first, then CP, DP and PP, as in Megatron."""

    rank: int
    size: int
    parallel: ParallelConfig
    device: torch.device
    host_group: dist.ProcessGroup  # all ranks, on gloo

    @property
    def dp(self) -> int:
        return self.size // (self.parallel.tp * self.parallel.cp * self.parallel.pp)

    @property
    def dp_rank(self) -> int:
        return self.rank // (self.parallel.tp * self.parallel.cp) % self.dp

    @property
    def pp_rank(self) -> int:
        return self.rank * self.parallel.pp // self.size

    @property
    def store(self) -> Any:
        """Keys and counters that any rank can use by itself, whatever the others are doing."""
        return dist.distributed_c10d._get_default_store()

    def barrier(self) -> None:
        """Collective."""
        dist.barrier(self.host_group)

    def gather_objects[T](self, value: T) -> list[T]:
        """Collective. Every rank's small Python value, in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host_group)
        return values

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """Collective, around work that is not. A `RunError` of any rank's becomes a `SharedError` of all."""
        own = None
        try:
            yield
        except RunError as error:
            own = str(error)
        for rank, message in enumerate(self.gather_objects(own)):
            if message is not None:
                (shared := SharedError(message)).is_echo = rank != self.rank
                raise shared

    def from_first[T](self, action: Callable[[], T]) -> T:
        """Collective. Only the first rank acts. Every rank gets its small result, or raises its plain error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (UsageError, RunError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.host_group)
        if isinstance(outcome[0], UsageError | RunError):
            raise outcome[0]
        return outcome[0]


@contextlib.contextmanager
def join(parallel: ParallelConfig = ParallelConfig()) -> Iterator[Mesh]:
    """Collective. Join the ranks that torchrun started, or be the only rank of a plain `python` process."""
    for name, value in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1")):
        os.environ.setdefault(name, value)  # vLLM reads them too
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        if device.index >= torch.cuda.device_count():
            raise UsageError(f"this node has more ranks (--nproc-per-node) than GPUs ({torch.cuda.device_count()})")
        torch.cuda.set_device(device)
    store, timeout = dist.HashStore() if size == 1 else None, timedelta(seconds=parallel.timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    host_group: Any = dist.new_group(backend="gloo", timeout=timeout)
    yield Mesh(rank, size, parallel, device, host_group)
    # Not after a failure: the other ranks would see a lost connection before this one has said why.
    dist.destroy_process_group()
