"""Attention over a paged cache, for the sequences of a pass that have more than one new token.

A tile is a run of one sequence's queries for one key/value group. The tiles are found on the device, so a captured
graph serves any pass with that many tokens.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.cache import Cache, attend_to_cache, rotate
from spmd_rl.kernels.chaining import is_hopper
from spmd_rl.kernels.constants import LOG2_E


class Tiling(NamedTuple):
    rows: int  # query heads
    tokens: int  # of the cache, at one time
    warps: int
    stages: int


def _tiling(cache: Cache) -> Tiling:
    if cache.head_size > 256:
        return Tiling(rows=32, tokens=32, warps=8, stages=2)
    if not is_hopper(cache.entries.device) or cache.head_size > 128:
        return Tiling(rows=64, tokens=32, warps=4, stages=3)
    return Tiling(rows=64, tokens=64, warps=4, stages=5)


class PromptTiles(NamedTuple):
    """How a pass's sequences are shared between this kernel and `paged_attention`."""

    starts: Tensor  # [sequences + 1] of their new tokens, in the pass
    lengths: Tensor  # [sequences]
    ends: Tensor  # [the most sequences] of their tiles
    decoded_lengths: Tensor  # [sequences] for `paged_attention`, with 0 for the sequences that have tiles


def find_prompt_tiles(starts: Tensor, lengths: Tensor, cache: Cache, queries: int, most: int) -> PromptTiles:
    """Find the tiles for all layers of a pass. A group has `queries` query heads, and a pass `most` sequences."""
    tiles = PromptTiles(starts, lengths, lengths.new_empty(triton.next_power_of_2(most)), torch.empty_like(lengths))
    _lay_out[(1,)](*tiles, len(lengths), queries, _tiling(cache).rows, len(tiles.ends))
    return tiles


def prompt_attention(
    query: Tensor,
    cache: Cache,
    table: Tensor,
    tiles: PromptTiles,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
    output: Tensor,
    horizons: Tensor | None = None,
) -> None:
    """Write the attention of the tokens that have tiles into `output`. That and `query` are [tokens, heads, size].

    A token sees those up to itself, or with `horizons` [tokens], up to the position that is given there.
    """
    count, heads, size = query.shape
    groups = cache.entries.shape[1]
    tiling = _tiling(cache)
    most_tiles = triton.cdiv(count * heads // groups, tiling.rows) + len(tiles.lengths)
    _attend[most_tiles, groups](
        output,
        query,
        *cache,
        table,
        tiles.starts,
        tiles.lengths,
        tiles.ends,
        sinks,
        horizons,
        scale,
        window,
        query.stride(0),
        table.stride(0),
        cache.layout,
        len(tiles.ends),
        tiling.tokens,
        tiling.stages,
        groups,
        heads // groups,
        tiling.rows,
        size,
        max(triton.next_power_of_2(size), 16),
        num_warps=tiling.warps,
    )


@triton.jit(do_not_specialize=["count"])
def _lay_out(
    starts: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    decoded_lengths: tl.tensor,
    count: tl.int32,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """`paged_attention` takes a sequence only if its one token has the same place in the pass as it has itself."""
    sequence = tl.arange(0, MOST)
    is_valid = sequence < count
    start = tl.load(starts + sequence, is_valid, 0)
    tokens = tl.load(starts + sequence + 1, is_valid, 0) - start
    is_decoded = (tokens == 1) & (start == sequence)
    tl.store(ends + sequence, tl.cumsum(tl.where(is_decoded, 0, tl.cdiv(tokens * QUERIES, ROWS)), 0))
    tl.store(decoded_lengths + sequence, tl.load(lengths + sequence, is_valid & is_decoded, 0), is_valid)


@triton.jit
def _attend(
    output: tl.tensor,
    query: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    ends: tl.tensor,
    sinks: tl.tensor,
    horizons: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    MOST: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    tile = tl.load(ends + MOST - 1) - 1 - tl.program_id(0)  # a sequence's last tiles take longest, and so start first
    if tile < 0:
        return
    group = tl.program_id(1).to(tl.int64)
    sequence = tl.sum((tl.load(ends + tl.arange(0, MOST)) <= tile).to(tl.int32))
    first_tile = tl.load(ends + sequence - 1, sequence > 0, 0)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    row = (tile - first_tile) * ROWS + tl.arange(0, ROWS)[:, None]
    is_valid = start + row // QUERIES < end
    token = tl.minimum(start + row // QUERIES, end - 1)  # in the pass; the spare rows repeat the last
    head = group * QUERIES + row % QUERIES
    column = tl.arange(0, PADDED)[None, :]
    queries = tl.load(query + token.to(tl.int64) * QUERY_STRIDE + head * SIZE + column, column < SIZE, 0)

    position = tl.load(lengths + sequence) - end + token
    latest = position
    if horizons is not None:
        latest = tl.load(horizons + token)
    earliest = None
    first = 0
    if WINDOW is not None:
        earliest = tl.maximum(position - WINDOW + 1, 0)
        first = tl.min(earliest)
    blocks = table + sequence * TABLE_STRIDE
    last = tl.max(latest)
    mean, normalizer = attend_to_cache(
        queries, entries, scales, blocks, group, first, last + 1, earliest, latest, SCALE, LAYOUT, TILE, SIZE, STAGES
    )
    if sinks is not None:
        mean /= 1 + tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - normalizer[:, None])
    if scales is not None:
        mean = rotate(mean)
    target = output + (token.to(tl.int64) * GROUPS * QUERIES + head) * SIZE + column
    tl.store(target, mean, is_valid & (column < SIZE))
