"""Gives the steps that only decode to our own attention kernel. Steps with a prompt in them stay with vLLM's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from spmd_rl.kernels.paged_attention import find_spans, paged_attention


def apply(model: torch.nn.Module, most_sequences: int) -> None:
    """Before CUDA graphs are captured. It changes only layers that run FlashAttention over the whole context alone."""
    layers: list[Any] = [
        each for each in model.modules() if isinstance(getattr(each, "impl", None), FlashAttentionImpl)
    ]
    layers = [each for each in layers if each.impl.sliding_window == (-1, -1) and not each.impl.logits_soft_cap]
    layers = [each for each in layers if each.impl.sinks is None]
    found: list[Any] = []  # the step's spans

    def attend(
        stock: Callable[..., Tensor],
        round_query: Any,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Tensor,
        step: Any,
        output: Tensor,
        **more: Any,
    ) -> Tensor:
        if step is None or step.max_query_len > 1:
            query = round_query(query.flatten(1), layer._q_scale)[0].view(query.shape) if round_query else query
            return stock(layer, query, key, value, cache, step, output, **more)
        cache, table = typed(cache), step.block_table
        if layer is layers[0]:
            queries = layer.num_heads // layer.num_kv_heads
            found[:] = [find_spans(table, step.seq_lens[: len(table)], cache, queries, most_sequences)]
        paged_attention(query, cache, table, found[0], layer.impl.scale, output, are_new=layer is layers[0])
        return output

    for layer in layers:
        # Beside an FP8 cache, vLLM's kernel needs FP8 queries, and ours does not.
        layer.impl.forward, layer.query_quant = functools.partial(attend, layer.impl.forward, layer.query_quant), None


def typed(cache: Tensor) -> Tensor:
    """vLLM holds an FP8 cache as bytes."""
    return cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache
