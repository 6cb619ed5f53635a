"""What a run is planned for: its own ranks, or the GPUs that a dry run is told of."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pynvml
import torch

from spmd_rl.config import ModelConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.plan.cards import CARDS
from spmd_rl.plan.footprint import GIB
from spmd_rl.system.distributed import Mesh

_HOST_RESERVE = 8 * GIB  # for a rank's libraries, its reward workers and the files that it writes


@dataclass(frozen=True)
class _CgroupFiles:
    limit: str  # the file with the limit on memory
    in_use: tuple[str, ...]  # the counts in memory.stat of what the kernel cannot drop


_CGROUP_FILES = {  # by the controller's name, which is empty in version 2 of cgroups
    "": _CgroupFiles("memory.max", ("anon", "shmem")),
    "memory": _CgroupFiles("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


@dataclass(frozen=True)
class Memory:
    """The memory of one rank, in bytes."""

    free: int  # on its device
    in_use: int  # on its device
    host: int  # free for what a plan offloads


def rank_count(config: RunConfig) -> int:
    if config.dry_run or config.rehearse:
        return config.plan.gpus or config.fewest_ranks
    return int(os.environ.get("WORLD_SIZE", "1"))


def plans_for_other_gpus(config: RunConfig) -> bool:
    """A rehearsal has the --plan options too, but runs on this machine's device."""
    return config.dry_run and config.plan.is_set


def device_type(config: RunConfig) -> str:
    if plans_for_other_gpus(config) or torch.cuda.is_available():
        return "cuda"
    return "cpu"


def model_options(config: RunConfig) -> ModelConfig:
    """Return the --model options, with the dtype that the planned GPUs would choose."""
    if plans_for_other_gpus(config) and config.model.dtype == "auto":
        return replace(config.model, dtype="bf16")
    return config.model


def total_bytes(config: RunConfig) -> int:
    """Return the memory of a rank's device, with nothing else in it."""
    if config.plan.gpu_gib:
        return int(config.plan.gpu_gib * GIB)
    if config.plan.card != "auto":
        return int(CARDS[config.plan.card].gib * GIB)
    if torch.cuda.is_available():
        _, total = torch.cuda.mem_get_info()
        return total
    if plans_for_other_gpus(config):
        return int(CARDS["h100"].gib * GIB)
    return psutil.virtual_memory().total


def host_bytes(root: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")) -> int:
    """Return this rank's share of what its host has free, within the limits of its Slurm job or its container."""
    free = psutil.virtual_memory().available
    for line in memberships.read_text().splitlines():
        _, controller, name = line.split(":", 2)
        cgroup = Path(name.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            with contextlib.suppress(OSError, ValueError, KeyError):  # it has no limit, or none on memory
                free = min(free, _free_in_cgroup(root / controller / ancestor, _CGROUP_FILES[controller]))
    return free // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _free_in_cgroup(folder: Path, files: _CgroupFiles) -> int:
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    in_use = sum(int(counts[name]) for name in files.in_use)
    return int((folder / files.limit).read_text()) - in_use


def measure_memory(mesh: Mesh) -> Memory:
    """Collective. Return the memory of the rank that has the least, since unequal caches would deadlock an engine."""
    if mesh.device.type != "cuda":
        return Memory(free=min(mesh.gather_objects(host_bytes())), in_use=0, host=0)
    cards = mesh.gather_objects(str(torch.cuda.get_device_properties(mesh.device).uuid))
    ranks_on_this_card = cards.count(cards[mesh.rank])
    host = host_bytes() - _HOST_RESERVE
    free, total = torch.cuda.mem_get_info(mesh.device)
    by_rank = mesh.gather_objects(Memory(free // ranks_on_this_card, (total - free) // ranks_on_this_card, host))
    return Memory(
        free=min(memory.free for memory in by_rank),
        in_use=max(memory.in_use for memory in by_rank),
        host=max(min(memory.host for memory in by_rank), 0),
    )


def check_driver() -> None:
    """Refuse a driver that is too old. torch counts the GPUs under it, but would compute on the CPU."""
    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        pynvml.nvmlInit()
        raise UsageError(
            f"this node has {count} GPU(s), but torch cannot use them with the NVIDIA driver "
            f"{pynvml.nvmlSystemGetDriverVersion()}; it needs a working one for CUDA 13 (580 or later). "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )
