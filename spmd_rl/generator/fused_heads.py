"""One kernel between a shared QKV projection and attention, where vLLM has up to five.

It reorders the heads, normalizes and rotates the queries and keys, and writes the cache. Like the trainer's `_heads`,
it computes in fp32 and rounds once.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from spmd_rl.model.architecture import Architecture


def apply(module: torch.nn.Module, model: Architecture) -> None:
    """After the weights, and before CUDA graphs are captured. Layers without RoPE, and streamed ones, stay vLLM's."""
    layers: list[Any] = [each for each in module.modules() if hasattr(getattr(each, "qkv_proj", None), "reordering")]
    for layer in layers if model.rope else ():
        layer.qkv_proj.reordering.remove()
        layer.forward = functools.partial(_forward, layer, model.has_qk_norm, model.norm_eps)


def _forward(layer: Any, has_norms: bool, eps: float, positions: Tensor, hidden_states: Tensor) -> Tensor:
    mixed, _bias = layer.qkv_proj(hidden_states)
    _, attention, cache, slots = get_attention_context(layer.attn.layer_name)
    # Other kernels' caches have other layouts, and vLLM writes those.
    writes = slots is not None and isinstance(attention.impl, FlashAttentionImpl) and cache.dtype == mixed.dtype
    norms = (layer.q_norm.weight, layer.k_norm.weight, eps) if has_norms else None
    table, groups = layer.rotary_emb.cos_sin_cache, attention.num_kv_heads
    query, key, value = heads(mixed, groups, positions, table, norms, (cache, slots) if writes else None)
    return layer.o_proj(attention(query, None, None) if writes else attention(query, key, value))[0]


def heads(
    mixed: Tensor,
    groups: int,
    positions: Tensor,
    table: Tensor,
    norms: tuple[Tensor, Tensor, float] | None,
    into: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, ...]:
    """The queries, keys and values, each [tokens, heads x size]. A row of `table` is a position's cosines and sines.

    `into` is a cache [blocks, groups, tokens, key and value] and the first tokens' slots in it, -1 for none.
    """
    ordered, size = torch.empty_like(mixed), table.shape[1]
    queries = mixed.shape[1] // (groups * size) - 2
    cache, slots = into or (None, None)
    _heads[len(mixed), groups](
        mixed,
        ordered,
        positions,
        table,
        *(norms or (None, None, 0.0)),
        cache,
        slots,
        0 if slots is None else len(slots),
        *((0, 0, 0, 0) if cache is None else (*cache.stride()[:3], cache.shape[2])),
        GROUPS=groups,
        QUERIES=queries,
        HALF=size // 2,
        ROWS=triton.next_power_of_2(queries + 2),
        COLUMNS=triton.next_power_of_2(size // 2),
        num_warps=2,
    )
    return ordered.split([groups * queries * size, groups * size, groups * size], 1)


@triton.jit(do_not_specialize=["slot_count"])
def _heads(
    mixed: tl.tensor,
    ordered: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.constexpr,
    cache: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.int32,
    BLOCK_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For one token and one key/value group, whose rows are its query heads, then its key, then its value."""
    token, group = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    is_query, is_value, is_column = row < QUERIES, row > QUERIES, column < HALF
    is_held = (row < QUERIES + 2) & is_column
    start = token * GROUPS * (QUERIES + 2)
    source = mixed + (start + group * (QUERIES + 2) + row) * 2 * HALF + column
    first, second = tl.load(source, is_held, 0).to(tl.float32), tl.load(source + HALF, is_held, 0).to(tl.float32)

    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF) + eps)
        first *= tl.where(is_value, 1.0, scale * _weights(query_norm, key_norm, column, is_query, is_column))
        second *= tl.where(is_value, 1.0, scale * _weights(query_norm, key_norm, column + HALF, is_query, is_column))
    angles = table + tl.load(positions + token) * 2 * HALF + column
    cos = tl.where(is_value, 1.0, tl.load(angles, is_column, 0).to(tl.float32))
    sin = tl.where(is_value, 0.0, tl.load(angles + HALF, is_column, 0).to(tl.float32))
    first, second = first * cos - second * sin, second * cos + first * sin

    target = ordered + (start + tl.where(is_query, group * QUERIES + row, row * GROUPS + group)) * 2 * HALF + column
    tl.store(target, first, is_held)
    tl.store(target + HALF, second, is_held)
    if cache is not None:
        slot = tl.load(slots + token, token < slot_count, -1)
        place = slot // BLOCK_TOKENS * BLOCK_STRIDE + group * GROUP_STRIDE + slot % BLOCK_TOKENS * TOKEN_STRIDE
        target = cache + place + (row - QUERIES) * 2 * HALF + column
        is_cached = is_held & (row >= QUERIES) & (slot >= 0)
        tl.store(target, first, is_cached)
        tl.store(target + HALF, second, is_cached)


@triton.jit
def _weights(query: tl.tensor, key: tl.tensor, column: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query + column, mask, 0), tl.load(key + column, mask, 0)).to(tl.float32)
