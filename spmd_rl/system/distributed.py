"""The ranks of a run, and the few exchanges between them that Megatron and vLLM do not make."""

import contextlib
import functools
import gc
import itertools
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import ClassVar, cast

import torch
import torch.distributed as dist

from spmd_rl.config import ParallelConfig
from spmd_rl.errors import RunError, SharedError, UsageError
from spmd_rl.system import loopback
from spmd_rl.system.roll_call import wait_for_all_ranks
from spmd_rl.system.stopping import owns_the_process

_TIME_TO_MEET = timedelta(hours=2)
_run_numbers = itertools.count()  # a process may make several runs


@dataclass(frozen=True)
class Mesh:
    """This rank's place. Ranks count through TP first, then CP, DP and PP, as in Megatron."""

    is_mirrored: ClassVar[bool] = False  # in a rehearsal, where no other rank exists

    rank: int
    size: int
    parallel: ParallelConfig
    device: torch.device
    host_group: dist.ProcessGroup  # all ranks, on gloo
    # What a library must forget before a further run in this process. It is done as the ranks part.
    parting: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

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
    def store(self) -> dist.Store:
        """Keys and counters that any rank can use by itself, whatever the others are doing."""
        return dist.distributed_c10d._get_default_store()

    def for_another_thread(self) -> "Mesh":
        """Collective. Return the same ranks with a group of their own, whose exchanges cannot meet this one's."""
        group = dist.new_group(backend="gloo", timeout=timedelta(seconds=self.parallel.timeout))
        return replace(self, host_group=cast(dist.ProcessGroup, group))

    def barrier(self) -> None:
        """Collective. Wait for all ranks."""
        dist.barrier(self.host_group)

    def gather_objects[T](self, value: T) -> list[T]:
        """Collective. Return every rank's small Python value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    @contextlib.contextmanager
    def sharing_failure(self) -> Iterator[None]:
        """Collective, around work that is not. A `RunError` on any rank becomes a `SharedError` on all."""
        local_message = None
        try:
            yield
        except RunError as error:
            local_message = str(error)
        for rank, message in enumerate(self.gather_objects(local_message)):
            if message is not None:
                shared = SharedError(message)
                shared.is_echo = rank != self.rank
                raise shared

    def from_first[T](self, action: Callable[[], T]) -> T:
        """Collective. Only the first rank acts. Every rank gets its small result, or raises its plain error."""
        outcome: object = None
        if self.rank == 0:
            try:
                outcome = action()
            except (UsageError, RunError) as error:
                outcome = error
        message = [outcome]
        dist.broadcast_object_list(message, 0, self.host_group)
        (outcome,) = message
        if isinstance(outcome, UsageError | RunError):
            raise outcome
        return cast(T, outcome)


@contextlib.contextmanager
def join(
    parallel: ParallelConfig = ParallelConfig(), make_mesh: Callable[[torch.device], Mesh] | None = None
) -> Iterator[Mesh]:
    """Collective. Join the ranks that torchrun started, or be the only rank of a plain `python` process.

    `make_mesh` starts torch.distributed in another way.
    """
    if dist.is_initialized():
        raise UsageError("this process has a group of torch.distributed already, and a run must make its own")
    run_number = next(_run_numbers)
    if run_number > 0:
        _release_memory()
    added_variables = _complete_environment()
    if make_mesh is None:
        mesh = _make_mesh(parallel, run_number)
    else:
        mesh = make_mesh(_select_device())
    has_failed = True
    try:
        yield mesh
        has_failed = False
    finally:
        _leave(mesh, added_variables, has_failed)


def release_gpu_memory() -> None:
    """Free the GPU for a script or a notebook that goes on. On a CPU this waits for the next run: it takes seconds."""
    if torch.cuda.is_initialized() and not owns_the_process():
        _release_memory()


def _complete_environment() -> list[str]:
    """Set the variables that torchrun or the user has not, and return their names. vLLM reads them too."""
    defaults = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    if _has_one_node():
        defaults |= loopback.ENVIRONMENT
    missing = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(missing)
    return list(missing)


def _make_mesh(parallel: ParallelConfig, run_number: int) -> Mesh:
    """Collective. Start torch.distributed."""
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    device = _select_device()
    timeout = timedelta(seconds=parallel.timeout)
    store = dist.HashStore() if size == 1 else dist.PrefixStore(f"run{run_number}", _rendezvous_store())
    store.set_timeout(timeout)
    wait_for_all_ranks(store, rank, size, parallel.timeout)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    host_group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
    return Mesh(rank, size, parallel, device, host_group)


def _select_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.index >= torch.cuda.device_count():
        node = socket.gethostname()
        raise UsageError(f"the node {node} has more ranks (--nproc-per-node) than GPUs ({torch.cuda.device_count()})")
    torch.cuda.set_device(device)
    return device


def _leave(mesh: Mesh, added_variables: list[str], has_failed: bool) -> None:
    """End the process groups. In a script or a notebook, which may make a further run, also undo all else."""
    if has_failed and mesh.size > 1 and not mesh.is_mirrored:
        return  # or other ranks would see a lost connection before this one has said why
    if has_failed and owns_the_process():
        return
    if not owns_the_process():
        mesh.parting.close()
        for name in added_variables:
            del os.environ[name]
    if dist.is_initialized():
        dist.destroy_process_group()


def _release_memory() -> None:
    """Collect an earlier run's models, which are garbage but were frozen."""
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


@functools.cache
def _rendezvous_store() -> dist.Store:
    """Connect to the store at which the ranks meet. One serves all runs of the process, as torchrun's does."""
    is_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if is_torchruns or not _has_one_node():
        store, _, _ = next(dist.rendezvous("env://", timeout=_TIME_TO_MEET))
        return store
    port = int(os.environ["MASTER_PORT"])
    if os.environ["RANK"] == "0":
        return loopback.serve_store(port)
    return dist.TCPStore(loopback.ADDRESS, port, timeout=_TIME_TO_MEET)


def _has_one_node() -> bool:
    size = os.environ.get("WORLD_SIZE", "1")
    return size == "1" or size == os.environ.get("LOCAL_WORLD_SIZE")
