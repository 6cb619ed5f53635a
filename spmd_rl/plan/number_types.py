"""Which models and devices can have the generator's narrower cache and weights."""

import torch

from spmd_rl.config import OnPolicyConfig, RunConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.latent_attention import LatentAttention
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.cards import choose_card
from spmd_rl.plan.fast_paths import FastPath, choose_fast_paths
from spmd_rl.plan.hardware import device_type, plans_for_other_gpus
from spmd_rl.plan.latent_attention import check_latent_attention
from spmd_rl.plan.layout import EngineLayout

FP8_CARDS = "a GPU such as the H100, H200 or B200"
_GENERATIONS_WITH_FP8 = (9, 10)  # the compute capability's first number


def check_number_types(config: OnPolicyConfig, model: Pretrained) -> None:
    """Refuse a --rollout.kv-dtype or a --rollout.weight-dtype that cannot work."""
    rollout = config.rollout
    device = device_type(config)
    check_latent_attention(model, device)
    obstacle = None
    if rollout.kv_dtype == "int8":
        obstacle = int8_cache_obstacle(model, device)
    elif rollout.kv_dtype == "fp8":
        obstacle = _fp8_obstacle(config) or _narrow_cache_obstacle(model, device)
    if obstacle is not None:
        raise UsageError(f"--rollout.kv-dtype {rollout.kv_dtype} is impossible, because {obstacle}")

    if rollout.weight_dtype == "int8":
        obstacle = choose_fast_paths(model, device, EngineLayout()).obstacles.get(FastPath.DECODE_PASS)
        if obstacle is not None:
            obstacle = f"only the decode pass reads them, and that is off since {obstacle}"
        if obstacle is None and model.adapter is not None:
            obstacle = "the model has a LoRA adapter"
        if obstacle is None and config.quant.format:
            obstacle = "--quant.format rounds the weights in its own way"
        if obstacle is not None:
            raise UsageError(f"--rollout.weight-dtype int8 is impossible, because {obstacle}")


def int8_cache_obstacle(model: Pretrained, device: str) -> str | None:
    if isinstance(model.attention, LatentAttention):
        return _narrow_cache_obstacle(model, device)
    *smaller, size = model.head_sizes
    if smaller or size > 256:
        return f"it needs heads of one size up to 256, and they have {' and '.join(map(str, model.head_sizes))}"
    if any(block.borrows_cache for block in model.attentions):
        return "layers share a cache"
    if size < 16 or size.bit_count() > 1:
        return f"its rotation needs heads whose size is a power of 2 from 16 on, and not {size}"
    return _narrow_cache_obstacle(model, device)


def _narrow_cache_obstacle(model: Pretrained, device: str) -> str | None:
    if isinstance(model.attention, LatentAttention):
        return "attention is latent"
    if model.count("attention") != len(model.layers):
        return "not every layer has attention"
    if device != "cuda":
        return None
    return choose_fast_paths(model, device, EngineLayout()).obstacles.get(FastPath.PAGED_ATTENTION)


def has_fp8(config: RunConfig) -> bool:
    """Tell whether the run's GPU, or the one that a dry run plans for, is a Hopper or a Blackwell with FP8."""
    if plans_for_other_gpus(config):
        return choose_card(config.plan).has_fp8
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in _GENERATIONS_WITH_FP8


def _fp8_obstacle(config: OnPolicyConfig) -> str | None:
    if has_fp8(config):
        return None
    return f"it needs {FP8_CARDS}"
