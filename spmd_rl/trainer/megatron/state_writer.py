"""Writes a rank's part of the optimizer's state from any thread, so that the run can go on meanwhile.

Megatron's own saving exchanges over the ranks' default group, which the run is using, and its asynchronous form needs
another library. So this gives Megatron's plan to torch's writer, with a group of the caller's.
"""

import contextlib
import io
import itertools
import mmap
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.mapping import ShardedBase, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from numpy.typing import NDArray
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.storage import WriteResult

from spmd_rl.compat.writer_lets_go import as_own_storage
from spmd_rl.trainer.megatron.placement import StoredPart
from spmd_rl.trainer.slices import Record

FILE_BYTES = 2**30  # each file is flushed as it ends, so the disk is at work from the first seconds
_WRITING_THREADS = 4
_PIECE_BYTES = 2**24
_COPYING_THREADS = 8  # a copy into fresh memory is bound by one core's page faults, not by the link


def describe_record(part: StoredPart, record: Record, data: torch.Tensor) -> ShardedTensor:
    """Tell Megatron where `data`, which has the record's shape, lies in the stored tensor."""
    return ShardedTensor(
        key=part.key_of(record),
        data=data,
        dtype=data.dtype,
        local_shape=record.box.shape,
        global_shape=record.box.tensor_shape,
        global_offset=record.box.corner,
        axis_fragmentations=None,
    )


class StateWriter:
    """Reads the optimizer's own tensors. They must stay as they are until `wait_until_read` returns."""

    def __init__(self, parts: list[StoredPart], folder: Path) -> None:
        self._parts = parts
        self._folder = folder
        self._is_read = threading.Event()
        self._gpu = None
        if torch.cuda.is_initialized():
            self._gpu = torch.cuda.current_device()
            torch.cuda.synchronize()  # other streams will read what the last update has written

    def wait_until_read(self) -> None:
        self._is_read.wait()

    def copy_to_host(self) -> None:
        """Copy the state, so that the next update does not have to wait for the disk."""

        def copy(part: StoredPart) -> StoredPart:
            return replace(part, values=_copy_on_host(part.values))

        with _thread_pool(_COPYING_THREADS, self._gpu) as threads:
            self._parts = list(threads.map(copy, self._parts))
        self._is_read.set()

    def write(self, group: dist.ProcessGroup) -> None:
        """Collective over `group`, which has all ranks. If any rank cannot write, all raise OSError."""
        by_name: dict[str, list[ShardedBase]] = defaultdict(list)
        for part in self._parts:
            for record in part.records:
                outline = torch.empty(record.box.shape, dtype=part.values.dtype, device="meta")
                by_name[part.key_of(record)].append(describe_record(part, record, outline))
        if dist.get_rank() == 0:  # Megatron's loader expects this entry
            common = ShardedObject("common_state", {}, global_shape=(1,), global_offset=(0,))
            by_name[common.unique_key].append(common)
        planner = _Planner(self._parts)
        files = _FileWriter(self._folder, self._gpu)
        try:
            dcp.save(mcore_to_pyt_state_dict(by_name), storage_writer=files, planner=planner, process_group=group)
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise OSError(f"on rank {rank}, {cause}") from error
        finally:
            planner.records.clear()  # it may live until a collection, and must not keep the copy so long
        self.close()

    def close(self) -> None:
        """Let go of the state and of any copy of it, whether it has been written or not."""
        self._parts = []
        self._is_read.set()


class _Planner(MCoreSavePlanner):
    """Hands torch's writer each record's values, on the host and in one piece."""

    def __init__(self, parts: list[StoredPart]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.records = {
            (part.key_of(record), record.box.corner): (part, record) for part in parts for record in part.records
        }

    def resolve_data(self, item: dcp.WriteItem) -> torch.Tensor | io.BytesIO:
        if item.tensor_data is None:
            return super().resolve_data(item)
        part, record = self.records[item.index.fqn, tuple(item.tensor_data.chunk.offsets)]
        span = part.span_of(record)
        if span.is_cuda:
            span = _copy_on_host(span)
        return as_own_storage(record.runs_in(span)).view(record.box.shape)


class _FileWriter(dcp.FileSystemWriter):
    """Writes several files at a time. With torch's own threads, a file that fails would be left out in silence."""

    def __init__(self, folder: Path, gpu: int | None) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # copying ahead takes pinned memory, which is never freed
        self._gpu = gpu

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        with _thread_pool(_WRITING_THREADS, self._gpu) as threads:
            by_file = list(threads.map(lambda part: self._write_file(part, planner), _split_into_files(plan)))
        results: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        results.set_result(list(itertools.chain.from_iterable(by_file)))
        return results

    def _write_file(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> list[WriteResult]:
        try:
            return super().write_data(plan, planner).wait()
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # after a failed write, torch fails again as it ends the record
                raise error.__context__ from None
            raise


def _copy_on_host(values: torch.Tensor) -> torch.Tensor:
    """Copy through a small pinned buffer, since a GPU copies into pinned memory far faster than into any other."""
    if not values.is_cuda:
        return values.clone()
    source = values.view(torch.uint8)
    target = _allocate(len(source))
    pinned = torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
    for start in range(0, len(source), _PIECE_BYTES):
        piece = source[start : start + _PIECE_BYTES]
        target[start : start + _PIECE_BYTES] = pinned[: len(piece)].copy_(piece).numpy()
    return torch.from_numpy(target).view(values.dtype)


def _allocate(size: int) -> NDArray[np.uint8]:
    """Return `size` bytes of mapped memory, which unlike NumPy's own is freed without holding the GIL."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # not every kernel has huge pages, which take far fewer faults
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def _split_into_files(plan: dcp.SavePlan) -> Iterator[dcp.SavePlan]:
    """Yield a plan for each `FILE_BYTES` of a rank's tensors, each with a file name of its own."""
    items_by_file = defaultdict(list)
    offset = 0
    for item in plan.items:
        items_by_file[offset // FILE_BYTES].append(item)
        if item.tensor_data is not None:
            offset += item.tensor_data.chunk.sizes.numel() * item.tensor_data.properties.dtype.itemsize
    for number, items in items_by_file.items():
        naming = plan.storage_data
        if number > 0:
            naming = replace(naming, prefix=f"{naming.prefix}{number}_")
        yield replace(plan, items=items, storage_data=naming)


def _thread_pool(size: int, gpu: int | None) -> ThreadPoolExecutor:
    """Each thread copies from the GPU on a stream of its own, beside the run's work."""

    def use_own_stream() -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)
            torch.cuda.set_stream(torch.cuda.Stream())

    return ThreadPoolExecutor(size, initializer=use_own_stream)
