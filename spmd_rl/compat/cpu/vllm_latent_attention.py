"""vLLM's latent attention for a CPU decodes in a compiled kernel, for one size, and has the prefix cache turned off.

With that kernel in torch, its code for prompts goes on from cached tokens, as on a GPU.
"""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def decode(output: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, lengths: Tensor) -> None:
    """`query` is [requests, heads, cached values], and `cache` [blocks, block size, cached values].

    A token's cached values are its key. The first of them, its latent, are also its value.
    """
    longest_in_blocks = math.ceil(int(lengths.max()) / cache.shape[1])
    keys = cache[block_table[:, :longest_in_blocks]].flatten(1, 2).float()
    is_unwritten = torch.arange(keys.shape[1]) >= lengths[:, None]
    keys.masked_fill_(is_unwritten[..., None], 0)
    scores = (query.float() @ keys.mT * scale).masked_fill(is_unwritten[:, None], -torch.inf)
    output.copy_(scores.softmax(2) @ keys[..., : output.shape[2]])


@functools.cache
def apply() -> None:
    from vllm import _cpu_ops
    from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend

    adjust = CpuPlatform.check_and_update_config

    def adjust_all_but_scheduling(config: VllmConfig) -> None:
        scheduler = config.scheduler_config
        is_chunked = scheduler.enable_chunked_prefill
        pass_tokens = scheduler.max_num_batched_tokens
        caches_prefixes = config.cache_config.enable_prefix_caching
        adjust(config)
        scheduler.enable_chunked_prefill = is_chunked
        scheduler.max_num_batched_tokens = pass_tokens
        config.cache_config.enable_prefix_caching = caches_prefixes

    CpuPlatform.check_and_update_config = staticmethod(adjust_all_but_scheduling)
    for backend in (MLACommonBackend, CPUMLABackend):
        backend.get_supported_head_sizes = classmethod(lambda _: [])  # any
    _cpu_ops.mla_decode_kvcache_cpu = decode
