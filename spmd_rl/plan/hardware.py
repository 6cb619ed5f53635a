"""What a run is planned for: its own ranks, or the GPUs that a dry run is told of."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pynvml
import torch

from spmd_rl.config import ModelConfig, OnPolicyConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.footprint import GIB
from spmd_rl.system.distributed import Mesh

_USUAL_GPU_GIB = 80
_HOST_RESERVE = 8 * GIB  # for a rank's libraries, its reward workers and the files that it writes
# By the controller's name in the two versions of cgroups: the limit, and the counts of what cannot be dropped.
_GROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


@dataclass(frozen=True)
class Memory:
    """A rank's, in bytes."""

    free: int
    in_use: int  # on its device
    host: int  # free for what a plan offloads


def rank_count(config: RunConfig) -> int:
    return (config.plan.gpus or config.fewest_ranks) if config.dry_run else int(os.environ.get("WORLD_SIZE", "1"))


def device_type(config: RunConfig) -> str:
    return "cuda" if config.plan.is_set or torch.cuda.is_available() else "cpu"


def model_options(config: RunConfig) -> ModelConfig:
    """With the dtype that the planned GPUs would choose."""
    return replace(config.model, dtype="bf16") if config.plan.is_set and config.model.dtype == "auto" else config.model


def total_bytes(config: RunConfig) -> int:
    """A rank's memory, with nothing else in it."""
    if config.plan.gpu_gib:
        return int(config.plan.gpu_gib * GIB)
    if torch.cuda.is_available():
        return torch.cuda.mem_get_info()[1]
    return _USUAL_GPU_GIB * GIB if config.plan.is_set else psutil.virtual_memory().total


def host_bytes(groups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """This rank's share of what its host has free, within the limits of its Slurm job or its container."""
    free = [psutil.virtual_memory().available]
    for _, controllers, name in (line.split(":", 2) for line in own.read_text().splitlines()):
        group = Path(name.lstrip("/"))
        for folder in (groups / controllers / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError, KeyError):  # it has no limit, or none on memory
                limit, in_use = _GROUP_FILES[controllers]
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free.append(int((folder / limit).read_text()) - sum(int(counts[each]) for each in in_use))
    return min(free) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def memory_of_all(mesh: Mesh) -> Memory:
    """Collective. The least of any rank, since unequal caches would deadlock an engine."""
    if mesh.device.type != "cuda":
        return Memory(min(mesh.gather_objects(host_bytes())), 0, 0)
    cards = mesh.gather_objects(str(torch.cuda.get_device_properties(mesh.device).uuid))
    sharing, host = cards.count(cards[mesh.rank]), host_bytes() - _HOST_RESERVE
    free, total = torch.cuda.mem_get_info(mesh.device)
    frees, in_use, hosts = zip(*mesh.gather_objects((free // sharing, (total - free) // sharing, host)), strict=True)
    return Memory(min(frees), max(in_use), max(min(hosts), 0))


def check_cache_type(config: OnPolicyConfig, model: Pretrained) -> None:
    """An FP8 cache needs FlashAttention 3 or 4."""
    if config.rollout.kv_dtype == "auto":
        return
    is_able = config.plan.is_set or (torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (9, 10))
    needs = {
        "a GPU such as the H100, H200 or B200": is_able,
        "--model.dtype bf16": model.dtype == torch.bfloat16,
        f"attention in every layer, which {model.options.name} lacks": model.count("attention") == len(model.layers),
    }
    if lacking := next((need for need, is_met in needs.items() if not is_met), None):
        raise UsageError(f"--rollout.kv-dtype {config.rollout.kv_dtype} needs {lacking}")


def check_driver() -> None:
    """torch counts the GPUs under any driver, but under one that is too old it computes on the CPU."""
    if (count := torch.cuda.device_count()) and not torch.cuda.is_available():
        pynvml.nvmlInit()
        raise UsageError(
            f"this node has {count} GPU(s), but torch cannot use them with the NVIDIA driver "
            f"{pynvml.nvmlSystemGetDriverVersion()}; it needs a working one for CUDA 13 (580 or later). "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )
