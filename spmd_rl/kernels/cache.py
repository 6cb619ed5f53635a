"""The paged cache of keys and values, as the kernels write and read it: in 16 bits, in FP8, or in int8.

In int8, each key and each value has a scale of its own. Before it is rounded, a Hadamard matrix rotates it, which
spreads an outlier over all its columns. Queries are rotated alike, so the logits stay the same, and attention's result
is rotated back. The matrix is its own inverse.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.constants import LOG2_E
from spmd_rl.kernels.int8 import BIAS, to_bytes, widen

_TOP = 127
_HEADROOM = tl.constexpr(8)  # attention's weights reach 2 to this power, so that a small scale leaves them within fp16


class Cache(NamedTuple):
    """One layer's cache."""

    entries: Tensor  # [blocks, groups, tokens, a key and then its value]; in int8, int16s with a byte of each
    scales: Tensor | None = None  # in int8: [blocks, groups, tokens, 2], as the upper halves of two fp32 numbers

    @property
    def head_size(self) -> int:
        return self.entries.shape[3] // (2 if self.scales is None else 1)

    @property
    def layout(self) -> tuple[int, int, int, int]:
        """The strides of a block, a group and a token in `entries`, and the number of tokens in a block."""
        block_stride, group_stride, token_stride, _ = self.entries.stride()
        return block_stride, group_stride, token_stride, self.entries.shape[2]


def arrange_cache(memory: Tensor, head_size: int) -> Cache:
    """View the memory that vLLM has for a layer, [blocks, groups, tokens, an entry], as a `Cache`.

    vLLM holds FP8 as bytes. An int8 block has all its entries first and then their scales, so that both are aligned.
    """
    if memory.dtype == torch.uint8:
        return Cache(memory.view(torch.float8_e4m3fn))
    blocks, groups, tokens, width = memory.shape
    if width == 2 * head_size:
        return Cache(memory)
    words = memory.view(torch.int16)
    words = words.as_strided((blocks, groups * tokens * words.shape[3]), (words.stride(0), 1))
    entries, scales = words.tensor_split([groups * tokens * head_size], 1)
    return Cache(entries.unflatten(1, (groups, tokens, -1)), scales.unflatten(1, (groups, tokens, -1)))


def rotated(heads: Tensor) -> Tensor:
    """Multiply [..., size] by the orthonormal Hadamard matrix, in fp32. The size is a power of 2."""
    result = heads.float()
    distance = 1
    while distance < heads.shape[-1]:
        left, right = result.unflatten(-1, (-1, 2, distance)).unbind(-2)
        result = torch.stack([left + right, left - right], -2).flatten(-3)
        distance *= 2
    return result / math.sqrt(heads.shape[-1])


def as_from_int8(heads: Tensor) -> Tensor:
    """Return the keys or values [..., size] that an int8 cache gives back for these, in plain torch."""
    spread = rotated(heads)
    scales = spread.abs().amax(-1, keepdim=True).clamp(min=1e-30) / _TOP
    scales = ((scales.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32)  # rounded up to 16 bits
    return rotated((spread / scales + 0.5).floor() * scales).to(heads.dtype)


@triton.jit
def rotate(heads: tl.tensor) -> tl.tensor:
    """Multiply [rows, size] by the orthonormal Hadamard matrix."""
    ROWS: tl.constexpr = heads.shape[0]
    SIZE: tl.constexpr = heads.shape[1]
    is_left = tl.arange(0, 2)[None, :, None] == 0
    for stage in tl.static_range(8):
        if 2 << stage <= SIZE:
            pairs = tl.reshape(heads, [ROWS * SIZE // (2 << stage), 2, 1 << stage])
            sums = tl.sum(pairs, 1, keep_dims=True)
            heads = tl.reshape(tl.where(is_left, sums, sums - 2 * pairs), [ROWS, SIZE])
    return heads * SIZE**-0.5


@triton.jit
def rotate_halves(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """Do what `rotate` does, to heads that come in two halves."""
    return rotate(first + second) * 2**-0.5, rotate(first - second) * 2**-0.5


@triton.jit
def store_in_cache(
    entries: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    group: tl.tensor,
    is_value: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    is_cached: tl.tensor,
    LAYOUT: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """Write a token's heads, which come in two halves and, for int8, rotated. The other tensors are [rows, 1]."""
    column = tl.arange(0, first.shape[1])[None, :]
    block = slot // LAYOUT[3] * LAYOUT[0]
    place = slot % LAYOUT[3]
    entry = entries + block + group * LAYOUT[1] + place * LAYOUT[2]
    if scales is None:
        target = entry + is_value * 2 * HALF + column
        tl.store(target, first, is_cached & (column < HALF))
        tl.store(target + HALF, second, is_cached & (column < HALF))
    else:
        largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True)
        bits = ((tl.maximum(largest, 1e-30) / (BIAS - 1)).to(tl.int32, bitcast=True) + 0xFFFF) >> 16
        tl.store(scales + block + (group * LAYOUT[3] + place) * 2 + is_value, bits, is_cached)
        steps = 1 / (bits << 16).to(tl.float32, bitcast=True)
        target = entry.to(tl.pointer_type(tl.uint8)) + 2 * column + is_value
        tl.store(target, to_bytes(first * steps), is_cached)
        tl.store(target + 2 * HALF, to_bytes(second * steps), is_cached)


@triton.jit
def attend_to_cache(
    queries: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    group: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    earliest: tl.tensor,
    latest: tl.tensor,
    SCALE: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
    SIZE: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """Attend over a sequence's tokens from `start` up to `end`, whose `blocks` are given.

    Each query sees only the tokens from its `earliest` to its `latest`, both [rows, 1], unless those are None.
    Return the weighted mean of the values, and their normalizer: the log2 of their weights' sum.
    """
    BLOCK_STRIDE: tl.constexpr = LAYOUT[0]
    BLOCK_TOKENS: tl.constexpr = LAYOUT[3]
    if entries.dtype.element_ty.is_fp8():  # which widens to fp16 in one instruction
        queries = queries.to(tl.float16)
    peak = tl.full([queries.shape[0]], -1e30, tl.float32)  # finite, since a query may see nothing of a tile
    mass = tl.zeros([queries.shape[0]], tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    column = tl.arange(0, queries.shape[1])[None, :]
    for tile_start in tl.range(start, end, TILE, num_stages=STAGES):
        token = tile_start + tl.arange(0, TILE)
        is_written = token < end
        block = tl.load(blocks + token // BLOCK_TOKENS, is_written, 0).to(tl.int64)
        place = token.to(tl.uint32) % BLOCK_TOKENS
        source = entries + group * LAYOUT[1] + (block * BLOCK_STRIDE + place * LAYOUT[2])[:, None] + column
        keys = tl.load(source, is_written[:, None] & (column < SIZE), 0.0)
        if scales is None:
            values = tl.load(source + SIZE, is_written[:, None] & (column < SIZE), 0.0).to(queries.dtype)
            logits = tl.dot(queries, keys.to(queries.dtype).T) * (SCALE * LOG2_E)
        else:
            pairs = scales.to(tl.pointer_type(tl.int32)) + group * BLOCK_TOKENS
            pair = tl.load(pairs + block * (BLOCK_STRIDE // 2) + place, is_written, 0)[None, :]
            values = widen(keys, 1, tl.float16)
            key_scales = (pair << 16).to(tl.float32, bitcast=True)
            logits = tl.dot(queries, widen(keys.T, 0, tl.float16)) * (key_scales * (SCALE * LOG2_E))

        is_visible = is_written[None, :]
        if latest is not None:
            is_visible = token[None, :] <= latest
        if earliest is not None:
            is_visible &= token[None, :] >= earliest
        logits = tl.where(is_visible, logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits, 1) - _HEADROOM)
        weights = tl.exp2(logits - higher[:, None])
        fading = tl.exp2(peak - higher)
        peak = higher
        mass = mass * fading + tl.sum(weights, 1)
        if scales is not None:
            weights *= (pair & ~0xFFFF).to(tl.float32, bitcast=True)
        total = tl.dot(weights.to(queries.dtype), values, total * fading[:, None])
    return total / mass[:, None], peak + tl.log2(mass)
