"""What a run is planned for: its own ranks, or the GPUs that a dry run is told of."""

import os
from dataclasses import replace

import psutil
import pynvml
import torch

from spmd_rl.config import ModelConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.plan.footprint import GIB

_USUAL_GPU_GIB = 80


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


def free_bytes(device: torch.device) -> int:
    """The memory that this rank can count on."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def check_driver() -> None:
    """torch counts the GPUs under any driver, but under one that is too old it computes on the CPU."""
    if (count := torch.cuda.device_count()) and not torch.cuda.is_available():
        pynvml.nvmlInit()
        raise UsageError(
            f"this node has {count} GPU(s), but torch cannot use them with the NVIDIA driver "
            f"{pynvml.nvmlSystemGetDriverVersion()}; it needs a working one for CUDA 13 (580 or later). "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        )
