"""Causal attention over a row of segments, each of which may also see an earlier one as its prefix.

Flash attention, but a prefix is read where it lies. The libraries' kernels need a copy of it for each segment, and
give back as many gradients. Nothing here is added atomically, so the results are the same each time.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.kernels.chaining import is_hopper
from spmd_rl.kernels.constants import LOG2_E
from spmd_rl.kernels.plain import AutogradContext

type Ints = NDArray[np.int64]

_ENOUGH_BLOCKS = 256  # to fill a GPU
_MOST_PIECES = 16


class AttentionOptions(NamedTuple):
    window: int | None  # how many tokens a token sees, itself included
    scale: float
    sinks: Tensor | None  # [heads] logits that take a share of the attention, and add nothing


@dataclass(frozen=True)
class Tiling:
    """A block of threads holds some `tokens` of one side, and walks the other side `step` at a time."""

    tokens: int
    step: int
    warps: int
    stages: int


@functools.cache
def tilings(device: torch.device, size: int) -> tuple[Tiling, Tiling, Tiling]:
    """Return the tilings for the output, for the queries' gradients, and for those of the keys and values."""
    if size > 256:  # the sums of such wide heads need the registers of twice as many threads
        step = 32 if is_hopper(device) else 16
        return Tiling(32, 32, 8, 1), Tiling(32, step, 8, 1), Tiling(16, step, 8, 1)
    if size <= 128 and is_hopper(device):
        return Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 32, 4, 3)
    if is_hopper(device):
        return Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2), Tiling(32, 32, 4, 2)
    tiling = Tiling(64, 32, 4, 2) if size <= 128 else Tiling(32, 32, 4, 1)
    return tiling, tiling, tiling


class Work(NamedTuple):
    """What one kernel has to do."""

    tiling: Tiling
    blocks: Tensor  # [blocks of threads, 5] int32, the longest first; the kernel names the five numbers


class Segments:
    """The work of the three kernels, for all layers of a micro-batch."""

    def __init__(self, bounds: Ints, prefixes: Ints, groups: int, size: int, device: torch.device) -> None:
        """`prefixes` has the segment that each one sees, or -1. Those that see one follow it directly."""
        output_tiling, query_tiling, key_tiling = tilings(device, size)
        starts = bounds[:-1]
        ends = bounds[1:]
        prefix_starts = starts[prefixes.clip(0)]
        prefix_lengths = (ends - starts)[prefixes.clip(0)] * (prefixes >= 0)
        origins = starts - prefix_lengths  # where each sequence would start, if its prefix lay just before it

        def query_blocks(tiling: Tiling) -> Ints:
            segment, first = _cut(starts, ends, tiling.tokens)
            columns = [first, starts[segment], ends[segment], prefix_starts[segment], prefix_lengths[segment]]
            return np.stack(columns, 1)[np.argsort(origins[segment] - first)]

        def send(table: Ints, dtype: torch.dtype = torch.int32) -> Tensor:
            tensor = torch.from_numpy(table).to(dtype)
            if device.type == "cuda":
                tensor = tensor.pin_memory()
            return tensor.to(device, non_blocking=True)

        key_blocks, self.pieces, pieced_rows = _key_blocks(bounds, prefixes, groups, key_tiling.tokens)
        self.output = Work(output_tiling, send(query_blocks(output_tiling)))
        self.query_gradients = Work(query_tiling, send(query_blocks(query_tiling)))
        self.key_gradients = Work(key_tiling, send(key_blocks))
        self.positions = send(np.arange(ends[-1]) - np.repeat(origins, ends - starts))
        self.pieced_rows = send(pieced_rows, torch.int64)


def _cut(starts: Ints, ends: Ints, length: int) -> tuple[Ints, Ints]:
    """Cut the segments into blocks of up to `length` tokens, and return each block's segment and first token."""
    counts = -((starts - ends) // length)
    segment = np.repeat(np.arange(len(counts)), counts)
    number_in_segment = np.arange(len(segment)) - (counts.cumsum() - counts)[segment]
    return segment, starts[segment] + number_in_segment * length


def _key_blocks(bounds: Ints, prefixes: Ints, groups: int, length: int) -> tuple[Ints, int, Ints]:
    """Return the blocks for `_key_gradients`, the number of pieces, and the rows of the prefixes that are in pieces.

    A short prefix has few blocks and many queries, which are then cut into pieces.
    The pieces' gradients are written past the last token's, one piece after another.
    """
    starts = bounds[:-1]
    ends = bounds[1:]
    reach = ends.copy()  # where the queries that see each segment end
    np.maximum.at(reach, prefixes[prefixes >= 0], ends[prefixes >= 0])
    segment, first = _cut(starts, ends, length)
    is_prefix = reach > ends
    pieces = min(_ENOUGH_BLOCKS // max(is_prefix[segment].sum() * groups, 1), _MOST_PIECES)
    is_pieced = is_prefix & (pieces > 1)
    rows = np.flatnonzero(np.repeat(is_pieced, ends - starts))

    uncut = np.stack([first, ends[segment], first, reach[segment], first], 1)
    blocks = [uncut[~is_pieced[segment]]]
    first, end, _, stop, _ = uncut[is_pieced[segment]].T
    for piece in range(pieces):
        piece_start = first + (stop - first) * piece // pieces
        piece_stop = first + (stop - first) * (piece + 1) // pieces
        target = bounds[-1] + piece * len(rows) + rows.searchsorted(first)
        blocks.append(np.stack([first, end, piece_start, piece_stop, target], 1))
    joined = np.concatenate(blocks)
    return joined[np.argsort(joined[:, 2] - joined[:, 3])], int(pieces), rows


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions
) -> Tensor:
    """Attend within the `segments`. Each tensor is [tokens, heads, size], and contiguous within a token."""
    return _PackedAttention.apply(query, key, value, options.sinks, segments, options)


class _PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _sinks: Tensor | None,  # an argument of its own, so that it gets a gradient
        segments: Segments,
        options: AttentionOptions,
    ) -> Tensor:
        output = query.new_empty(query.shape)
        normalizers = query.new_empty(query.shape[:2], dtype=torch.float32)
        _launch(_forward, segments.output, options, query, key, value, output, normalizers, options.sinks)
        ctx.save_for_backward(query, key, value, output, normalizers)
        ctx.segments = segments
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, normalizers = ctx.saved_tensors
        segments = ctx.segments
        options = ctx.options
        count = len(key)
        rows = segments.pieced_rows
        means = torch.empty_like(normalizers)
        d_query = torch.empty_like(output)
        d_both = key.new_empty(2, count + segments.pieces * len(rows), *key.shape[1:])  # of the keys, and the values
        common = query, key, value, d_output.contiguous(), normalizers, means
        _launch(_query_gradients, segments.query_gradients, options, *common, output, d_query)
        _launch(_key_gradients, segments.key_gradients, options, *common, *d_both, segments.positions)
        if len(rows):
            d_both.index_copy_(1, rows, d_both[:, count:].unflatten(1, (segments.pieces, -1)).sum(1))
        d_key, d_value = d_both[:, :count]

        d_sinks = None
        if ctx.needs_input_grad[3]:
            shares = torch.exp2(options.sinks.float() * LOG2_E.value - normalizers)
            d_sinks = -(shares * means).sum(0).to(options.sinks.dtype)
        return d_query, d_key, d_value, d_sinks, None, None


def _launch(
    kernel: triton.JITFunction,
    work: Work,
    options: AttentionOptions,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *other_tensors: Tensor | None,
) -> None:
    _, heads, size = query.shape
    groups = key.shape[1]
    tiling = work.tiling
    programs_per_block = groups if kernel is _key_gradients else heads
    kernel[(len(work.blocks) * programs_per_block,)](
        work.blocks,
        query,
        key,
        value,
        *other_tensors,
        SCALE=options.scale,
        WINDOW=options.window or 0,
        QUERY_STRIDE=query.stride(0),
        KEY_STRIDE=key.stride(0),
        VALUE_STRIDE=value.stride(0),
        HEADS=heads,
        QUERIES=heads // groups,
        SIZE=size,
        PADDED=max(triton.next_power_of_2(size), 16),
        TOKENS=tiling.tokens,
        STEP=tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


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
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Attend for one head's queries from `first` on, in the segment from `start` to `end`.

    Its prefix begins at `prefix`, and has `shared` tokens. Keys are counted by their position in the sequence.
    A normalizer is the log2 of the sum of a query's weights.
    """
    head = tl.program_id(0) % HEADS
    first, start, end, prefix, shared = _block(blocks, HEADS)
    rows = first + tl.arange(0, TOKENS)
    group = head // QUERIES * SIZE
    queries = _rows(query + head * SIZE, rows, rows < end, QUERY_STRIDE, SIZE, PADDED)
    peak = tl.full([TOKENS], -1e30, tl.float32)
    mass = tl.zeros([TOKENS], tl.float32)  # a window may hide a whole step
    if sinks is not None:
        peak = mass + tl.load(sinks + head).to(tl.float32) * LOG2_E
        mass = mass + 1
    total = tl.zeros([TOKENS, PADDED], tl.float32)
    shift = start - shared
    lowest, diagonal = _steps(first - shift, WINDOW, STEP)
    length = tl.minimum(first + TOKENS, end) - shift
    for is_masked in tl.static_range(2):
        for step_start in range(diagonal if is_masked else lowest, length if is_masked else diagonal, STEP):
            positions = step_start + tl.arange(0, STEP)
            seen = positions + tl.where(positions < shared, prefix, shift)
            is_valid = positions < length
            keys = _rows(key + group, seen, is_valid, KEY_STRIDE, SIZE, PADDED)
            logits = tl.dot(queries, keys.T)
            if is_masked:
                logits = tl.where(_sees(rows - shift, positions, WINDOW), logits, float("-inf"))
            higher = tl.maximum(peak, tl.max(logits, 1) * (SCALE * LOG2_E))
            weights = tl.exp2(logits * (SCALE * LOG2_E) - higher[:, None])
            fading = tl.exp2(peak - higher)
            values = _rows(value + group, seen, is_valid, VALUE_STRIDE, SIZE, PADDED)
            total = tl.dot(weights.to(values.dtype), values, total * fading[:, None])
            peak = higher
            mass = mass * fading + tl.sum(weights, 1)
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
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write `d_query`, and also `means`: for each query, the weighted mean of its weights' gradients."""
    head = tl.program_id(0) % HEADS
    first, start, end, prefix, shared = _block(blocks, HEADS)
    rows = first + tl.arange(0, TOKENS)
    group = head // QUERIES * SIZE
    queries = _rows(query + head * SIZE, rows, rows < end, QUERY_STRIDE, SIZE, PADDED)
    slopes = _rows(d_output + head * SIZE, rows, rows < end, HEADS * SIZE, SIZE, PADDED)
    mean = tl.sum(_rows(output + head * SIZE, rows, rows < end, HEADS * SIZE, SIZE, PADDED).to(tl.float32) * slopes, 1)
    tl.store(means + rows * HEADS + head, mean, rows < end)
    normalizer = tl.load(normalizers + rows * HEADS + head, rows < end, 0)
    total = tl.zeros([TOKENS, PADDED], tl.float32)
    shift = start - shared
    lowest, diagonal = _steps(first - shift, WINDOW, STEP)
    length = tl.minimum(first + TOKENS, end) - shift
    for is_masked in tl.static_range(2):
        for step_start in range(diagonal if is_masked else lowest, length if is_masked else diagonal, STEP):
            positions = step_start + tl.arange(0, STEP)
            seen = positions + tl.where(positions < shared, prefix, shift)
            is_valid = positions < length
            keys = _rows(key + group, seen, is_valid, KEY_STRIDE, SIZE, PADDED)
            values = _rows(value + group, seen, is_valid, VALUE_STRIDE, SIZE, PADDED)
            weights = tl.exp2(tl.dot(queries, keys.T) * (SCALE * LOG2_E) - normalizer[:, None])
            if is_masked:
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
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write the gradients of one group's keys and values from `first` on, into the rows from `target` on.

    They are sums over the queries from `start` to `stop`, of all heads of the group.
    """
    group = tl.program_id(0) % (HEADS // QUERIES)
    first, end, start, stop, target = _block(blocks, HEADS // QUERIES)
    rows = first + tl.arange(0, TOKENS)
    keys = _rows(key + group * SIZE, rows, rows < end, KEY_STRIDE, SIZE, PADDED)
    values = _rows(value + group * SIZE, rows, rows < end, VALUE_STRIDE, SIZE, PADDED)
    d_keys = tl.zeros([TOKENS, PADDED], tl.float32)
    d_values = tl.zeros([TOKENS, PADDED], tl.float32)
    if WINDOW:
        stop = tl.where(stop <= end, tl.minimum(stop, first + TOKENS + WINDOW), stop)
        limits = tl.load(positions + rows, rows < end, 0) + WINDOW
    turns = tl.cdiv(stop - start, STEP) * QUERIES
    diagonal = tl.minimum(tl.cdiv(tl.maximum(first + TOKENS - start, 0), STEP) * QUERIES, turns)
    for is_past in tl.static_range(2):
        for turn in range(diagonal if is_past else 0, turns if is_past else diagonal):
            head = group * QUERIES + turn % QUERIES
            asking = start + turn // QUERIES * STEP + tl.arange(0, STEP)
            queries = _rows(query + head * SIZE, asking, asking < stop, QUERY_STRIDE, SIZE, PADDED)
            slopes = _rows(d_output + head * SIZE, asking, asking < stop, HEADS * SIZE, SIZE, PADDED)
            normalizer = tl.load(normalizers + asking * HEADS + head, asking < stop, 0)
            mean = tl.load(means + asking * HEADS + head, asking < stop, 0)
            weights = tl.exp2(tl.dot(keys, queries.T) * (SCALE * LOG2_E) - normalizer[None, :])
            if not is_past:
                weights = tl.where(rows[:, None] <= asking[None, :], weights, 0.0)
            if WINDOW:
                weights = tl.where(tl.load(positions + asking, asking < stop)[None, :] < limits[:, None], weights, 0.0)
            d_values = tl.dot(weights.to(slopes.dtype), slopes, d_values)
            d_keys = tl.dot((weights * (tl.dot(values, slopes.T) - mean[None, :])).to(keys.dtype), queries, d_keys)
    places = rows - first + target
    stride = HEADS // QUERIES * SIZE
    _store(d_key + group * SIZE, places, rows < end, d_keys * SCALE, stride, SIZE, PADDED)
    _store(d_value + group * SIZE, places, rows < end, d_values, stride, SIZE, PADDED)


@triton.jit
def _steps(position: tl.tensor, WINDOW: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """Return where the keys begin for queries from this position on, and where those begin that need a mask."""
    if WINDOW:
        lowest = tl.maximum(position + 1 - WINDOW, 0) // STEP * STEP
        masked = lowest
    else:
        lowest = 0
        masked = (position + 1) // STEP * STEP
    return lowest, masked


@triton.jit
def _sees(asking: tl.tensor, positions: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    is_seen = positions[None, :] <= asking[:, None]
    if WINDOW:
        is_seen &= positions[None, :] > asking[:, None] - WINDOW
    return is_seen


@triton.jit
def _block(blocks: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    entry = blocks + tl.program_id(0) // HEADS * 5
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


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
