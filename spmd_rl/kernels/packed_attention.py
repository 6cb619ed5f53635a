"""Causal attention over a row of segments, each of which may also see an earlier one as its prefix.

Flash attention, but a prefix is read where it lies. The libraries' kernels need a copy of it for each segment, and
give back as many gradients. Nothing here is added atomically, so the results are the same each time.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.kernels.chaining import is_hopper

type Ints = NDArray[np.int64]

_LOG2_E = tl.constexpr(math.log2(math.e))
_ENOUGH_BLOCKS, _MOST_PIECES = 256, 16  # to fill a GPU


class Reach(NamedTuple):
    window: int | None  # how many tokens one sees, with itself
    scale: float
    sinks: Tensor | None  # [heads] logits that take a share of the attention, and add nothing


@dataclass(frozen=True)
class Tiling:
    """A block of threads holds `own` tokens, and walks the other side `step` at a time."""

    own: int
    step: int
    warps: int
    stages: int


@functools.cache
def tilings(device: torch.device, size: int) -> tuple[Tiling, Tiling, Tiling]:
    """For the output, the queries' gradients, and those of the keys and values."""
    if size <= 128 and is_hopper(device):
        return Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)
    return (Tiling(64, 32, 4, 2) if size <= 128 else Tiling(32, 32, 4, 1),) * 3


class Segments:
    """The blocks of work for all layers of a micro-batch, the longest first."""

    def __init__(self, bounds: Ints, prefixes: Ints, groups: int, size: int, device: torch.device) -> None:
        """`prefixes` has the segment that each one sees, or -1. Those that see one follow it directly."""
        self.tilings = forward, queries, keys = tilings(device, size)
        (starts, ends), seen = (bounds[:-1], bounds[1:]), prefixes.clip(0)
        shared = (ends - starts)[seen] * (prefixes >= 0)

        def query_blocks(tiling: Tiling) -> Ints:
            segment, first = _cut(starts, ends, tiling.own)
            blocks = np.stack([first, *(each[segment] for each in (starts, ends, starts[seen], shared))], 1)
            return blocks[np.argsort((starts - shared)[segment] - first)]

        key_blocks, self.pieces, rows = _key_blocks(bounds, prefixes, groups, keys.own)
        positions = np.arange(ends[-1]) - np.repeat(starts - shared, ends - starts)
        tables = map(torch.from_numpy, (query_blocks(forward), query_blocks(queries), key_blocks, positions))
        pinned = (each.pin_memory() if device.type == "cuda" else each for each in (*map(Tensor.int, tables), rows))
        *self.blocks, self.positions, self.pieced_rows = (each.to(device, non_blocking=True) for each in pinned)


def _cut(starts: Ints, ends: Ints, length: int) -> tuple[Ints, Ints]:
    """Each block's segment and first token."""
    counts = -((starts - ends) // length)
    segment = np.repeat(np.arange(len(counts)), counts)
    return segment, starts[segment] + (np.arange(len(segment)) - (counts.cumsum() - counts)[segment]) * length


def _key_blocks(bounds: Ints, prefixes: Ints, groups: int, length: int) -> tuple[Ints, int, Tensor]:
    """A short prefix has few blocks and many queries, which are then cut into pieces. So this also gives their number,
    and the prefixes' rows. The pieces' gradients are written past the last token's, one piece after another.
    """
    starts, ends, reach = bounds[:-1], bounds[1:], bounds[1:].copy()
    np.maximum.at(reach, prefixes[prefixes >= 0], ends[prefixes >= 0])
    segment, first = _cut(starts, ends, length)
    is_prefix = reach > ends
    pieces = min(_ENOUGH_BLOCKS // max(is_prefix[segment].sum() * groups, 1), _MOST_PIECES)
    is_pieced = is_prefix & (pieces > 1)
    rows = np.flatnonzero(np.repeat(is_pieced, ends - starts))

    whole = np.stack([first, ends[segment], first, reach[segment], first], 1)
    blocks, cut = [whole[~is_pieced[segment]]], whole[is_pieced[segment]]
    for piece in range(pieces):
        first, end, _, last, _ = cut.T
        queries = (first + (last - first) * each // pieces for each in (piece, piece + 1))
        blocks.append(np.stack([first, end, *queries, bounds[-1] + piece * len(rows) + rows.searchsorted(first)], 1))
    joined = np.concatenate(blocks)
    return joined[np.argsort(joined[:, 2] - joined[:, 3])], int(pieces), torch.from_numpy(rows)


def packed_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, reach: Reach) -> Tensor:
    """Each is [tokens, heads, size], and contiguous within a token."""
    return _PackedAttention.apply(query, key, value, reach.sinks, segments, reach)


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, _: Any, segments: Segments, reach: Reach) -> Any:
        output, normalizers = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        _launch(_forward, 0, segments, reach, query, key, value, output, normalizers, reach.sinks)
        ctx.save_for_backward(query, key, value, output, normalizers)
        ctx.segments, ctx.reach = segments, reach
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        query, key, value, output, normalizers = ctx.saved_tensors
        segments, reach, count, means = ctx.segments, ctx.reach, len(key), torch.empty_like(normalizers)
        d_query, rows = torch.empty_like(output), segments.pieced_rows
        d_both = key.new_empty(2, count + segments.pieces * len(rows), *key.shape[1:])
        common = query, key, value, d_output.contiguous(), normalizers, means
        _launch(_query_gradients, 1, segments, reach, *common, output, d_query)
        _launch(_key_gradients, 2, segments, reach, *common, *d_both, segments.positions)
        if len(rows):
            d_both.index_copy_(1, rows, d_both[:, count:].unflatten(1, (segments.pieces, -1)).sum(1))
        if not ctx.needs_input_grad[3]:
            return d_query, *d_both[:, :count], None, None, None
        shares = torch.exp2(reach.sinks.float() * _LOG2_E.value - normalizers)
        return d_query, *d_both[:, :count], -(shares * means).sum(0).to(reach.sinks.dtype), None, None


def _launch(kernel: Any, role: int, segments: Segments, reach: Reach, *tensors: Any) -> None:
    (_, heads, size), groups = tensors[0].shape, tensors[1].shape[1]
    tiling, blocks = segments.tilings[role], segments.blocks[role]
    across = groups if kernel is _key_gradients else heads
    strides = (each.stride(0) for each in tensors[:3])
    shape = (
        reach.scale,
        reach.window or 0,
        *strides,
        heads,
        heads // groups,
        size,
        max(triton.next_power_of_2(size), 16),
    )
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    kernel[(len(blocks) * across,)](blocks, *tensors, *shape, tiling.own, tiling.step, **options)


@triton.jit
def _forward(
    blocks: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    normalizers: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Keys are counted by their position in the sequence. A normalizer is the log2 of the sum."""
    head, (first, start, end, prefix, shared) = tl.program_id(0) % HEADS, _block(blocks, HEADS)
    rows, group = first + tl.arange(0, OWN), head // QUERIES * SIZE
    queries = _rows(query + head * SIZE, rows, rows < end, QUERY_STRIDE, SIZE, PADDED)
    peak, mass = tl.full([OWN], -1e30, tl.float32), tl.zeros([OWN], tl.float32)  # a window may hide a whole step
    if sinks is not None:
        peak, mass = mass + tl.load(sinks + head).to(tl.float32) * _LOG2_E, mass + 1
    total, shift = tl.zeros([OWN, PADDED], tl.float32), start - shared
    lowest, diagonal = _steps(first - shift, WINDOW, STEP)
    length = tl.minimum(first + OWN, end) - shift
    for is_cut in tl.static_range(2):
        for at in range(diagonal if is_cut else lowest, length if is_cut else diagonal, STEP):
            positions = at + tl.arange(0, STEP)
            seen, is_held = positions + tl.where(positions < shared, prefix, shift), positions < length
            keys = _rows(key + group, seen, is_held, KEY_STRIDE, SIZE, PADDED)
            scores = tl.dot(queries, keys.T)
            if is_cut:
                scores = tl.where(_sees(rows - shift, positions, WINDOW), scores, float("-inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * (SCALE * _LOG2_E))
            weights, fading = tl.exp2(scores * (SCALE * _LOG2_E) - higher[:, None]), tl.exp2(peak - higher)
            values = _rows(value + group, seen, is_held, VALUE_STRIDE, SIZE, PADDED)
            total = tl.dot(weights.to(values.dtype), values, total * fading[:, None])
            peak, mass = higher, mass * fading + tl.sum(weights, 1)
    _store(output + head * SIZE, rows, rows < end, total / mass[:, None], HEADS * SIZE, SIZE, PADDED)
    tl.store(normalizers + rows * HEADS + head, peak + tl.log2(mass), rows < end)


@triton.jit
def _query_gradients(
    blocks: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_output: tl.tensor,
    normalizers: tl.tensor,
    means: tl.tensor,
    output: tl.tensor,
    d_query: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Also writes `means`: for each query, the weighted mean of its weights' gradients."""
    head, (first, start, end, prefix, shared) = tl.program_id(0) % HEADS, _block(blocks, HEADS)
    rows, group = first + tl.arange(0, OWN), head // QUERIES * SIZE
    queries = _rows(query + head * SIZE, rows, rows < end, QUERY_STRIDE, SIZE, PADDED)
    slopes = _rows(d_output + head * SIZE, rows, rows < end, HEADS * SIZE, SIZE, PADDED)
    mean = tl.sum(_rows(output + head * SIZE, rows, rows < end, HEADS * SIZE, SIZE, PADDED).to(tl.float32) * slopes, 1)
    tl.store(means + rows * HEADS + head, mean, rows < end)
    normalizer = tl.load(normalizers + rows * HEADS + head, rows < end, 0)
    total, shift = tl.zeros([OWN, PADDED], tl.float32), start - shared
    lowest, diagonal = _steps(first - shift, WINDOW, STEP)
    length = tl.minimum(first + OWN, end) - shift
    for is_cut in tl.static_range(2):
        for at in range(diagonal if is_cut else lowest, length if is_cut else diagonal, STEP):
            positions = at + tl.arange(0, STEP)
            seen, is_held = positions + tl.where(positions < shared, prefix, shift), positions < length
            keys = _rows(key + group, seen, is_held, KEY_STRIDE, SIZE, PADDED)
            values = _rows(value + group, seen, is_held, VALUE_STRIDE, SIZE, PADDED)
            weights = tl.exp2(tl.dot(queries, keys.T) * (SCALE * _LOG2_E) - normalizer[:, None])
            if is_cut:
                weights = tl.where(_sees(rows - shift, positions, WINDOW), weights, 0.0)
            total = tl.dot((weights * (tl.dot(slopes, values.T) - mean[:, None])).to(keys.dtype), keys, total)
    _store(d_query + head * SIZE, rows, rows < end, total * SCALE, HEADS * SIZE, SIZE, PADDED)


@triton.jit
def _key_gradients(
    blocks: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_output: tl.tensor,
    normalizers: tl.tensor,
    means: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    positions: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Over the queries from `start` to `stop`, of all heads of the group."""
    group, (first, end, start, stop, target) = tl.program_id(0) % (HEADS // QUERIES), _block(blocks, HEADS // QUERIES)
    rows = first + tl.arange(0, OWN)
    keys = _rows(key + group * SIZE, rows, rows < end, KEY_STRIDE, SIZE, PADDED)
    values = _rows(value + group * SIZE, rows, rows < end, VALUE_STRIDE, SIZE, PADDED)
    d_keys, d_values = tl.zeros([OWN, PADDED], tl.float32), tl.zeros([OWN, PADDED], tl.float32)
    if WINDOW:
        stop = tl.where(stop <= end, tl.minimum(stop, first + OWN + WINDOW), stop)
        limits = tl.load(positions + rows, rows < end, 0) + WINDOW
    turns = tl.cdiv(stop - start, STEP) * QUERIES
    diagonal = tl.minimum(tl.cdiv(tl.maximum(first + OWN - start, 0), STEP) * QUERIES, turns)
    for is_past in tl.static_range(2):
        for turn in range(diagonal if is_past else 0, turns if is_past else diagonal):
            head, asking = group * QUERIES + turn % QUERIES, start + turn // QUERIES * STEP + tl.arange(0, STEP)
            queries = _rows(query + head * SIZE, asking, asking < stop, QUERY_STRIDE, SIZE, PADDED)
            slopes = _rows(d_output + head * SIZE, asking, asking < stop, HEADS * SIZE, SIZE, PADDED)
            normalizer = tl.load(normalizers + asking * HEADS + head, asking < stop, 0)
            mean = tl.load(means + asking * HEADS + head, asking < stop, 0)
            weights = tl.exp2(tl.dot(keys, queries.T) * (SCALE * _LOG2_E) - normalizer[None, :])
            if not is_past:
                weights = tl.where(rows[:, None] <= asking[None, :], weights, 0.0)
            if WINDOW:
                weights = tl.where(tl.load(positions + asking, asking < stop)[None, :] < limits[:, None], weights, 0.0)
            d_values = tl.dot(weights.to(slopes.dtype), slopes, d_values)
            d_keys = tl.dot((weights * (tl.dot(values, slopes.T) - mean[None, :])).to(keys.dtype), queries, d_keys)
    places, stride = rows - first + target, HEADS // QUERIES * SIZE
    _store(d_key + group * SIZE, places, rows < end, d_keys * SCALE, stride, SIZE, PADDED)
    _store(d_value + group * SIZE, places, rows < end, d_values, stride, SIZE, PADDED)


@triton.jit
def _steps(position: tl.tensor, WINDOW: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """For queries from this position on, where the keys begin, and where those begin that need a mask."""
    if WINDOW:
        lowest = tl.maximum(position + 1 - WINDOW, 0) // STEP * STEP
        masked = lowest
    else:
        lowest, masked = 0, (position + 1) // STEP * STEP
    return lowest, masked


@triton.jit
def _sees(asking: tl.tensor, positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    is_seen = positions[None, :] <= asking[:, None]
    if WINDOW:
        is_seen &= positions[None, :] > asking[:, None] - WINDOW
    return is_seen


@triton.jit
def _block(blocks: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    own = blocks + tl.program_id(0) // HEADS * 5
    return tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4)


@triton.jit
def _rows(
    source: tl.tensor, rows: tl.tensor, mask: tl.tensor, stride: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    column = tl.arange(0, PADDED)[None, :]
    return tl.load(source + rows[:, None].to(tl.int64) * stride + column, mask[:, None] & (column < SIZE), 0)


@triton.jit
def _store(
    target: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
    stride: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)[None, :]
    tl.store(target + rows[:, None].to(tl.int64) * stride + column, values, mask[:, None] & (column < SIZE))
