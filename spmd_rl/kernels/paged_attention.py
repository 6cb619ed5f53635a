"""A decode step's attention over a paged cache, at the same rate for many short sequences as for a few long ones.

A run of neighbouring sequences reads the blocks that it shares once, as one span of keys, and each sequence has a span
for the rest. All spans are cut into tiles, and every block of threads takes equally many of those. A last kernel merges
each sequence's parts. The spans are found on the device, so a captured graph follows as sequences come and go.
A sequence that is longer than the layer's window shares nothing, and its one span is the window.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.cache import Cache, attend_to_cache, rotate
from spmd_rl.kernels.chaining import LINE, chaining_options, count_processors, is_hopper, prefetch, take_over
from spmd_rl.kernels.constants import LOG2_E

_REGISTERS = 2**16  # of a processor
_PREFETCHED = tl.constexpr(32)  # tokens of an int8 cache, for each block of threads
_COMPARED = 256  # blocks, at one time


@dataclass(frozen=True)
class Tiling:
    tokens: int = 64
    rows: int = 16  # the fewest query heads that read a span together
    per_processor: int = 2  # blocks of threads
    warps: int = 4
    stages: int = 3
    merged: int = 16  # parts, at one time
    merge_warps: int = 2


def _tiling(cache: Cache, count: int) -> Tiling:
    """Choose the tiling for a step of `count` sequences. These were tuned for heads of 64 and of 128."""
    if cache.head_size > 256:  # a longer tile would not fit into the shared memory
        return Tiling(tokens=32, stages=2)
    if not is_hopper(cache.entries.device) or cache.head_size > 128:
        return Tiling()
    is_fp8 = cache.entries.itemsize == 1
    is_small = cache.head_size <= 64
    has_few_parts = count > 32 or (is_small and cache.entries.shape[1] >= 16)  # to merge, for each head
    by_single_warps = Tiling(tokens=32, per_processor=8, warps=1, merged=8, merge_warps=1)
    if cache.scales is not None and not is_small and count <= 8:  # fewer blocks of threads leave fewer parts to merge
        tokens = 64 if count <= 2 else 32
        return Tiling(tokens, per_processor=4, warps=tokens // 32, stages=5, merged=64, merge_warps=4)
    if cache.scales is not None:
        tiling = replace(by_single_warps, stages=5 if is_small else 3)
        return tiling if has_few_parts else replace(tiling, merged=64, merge_warps=4)
    if is_small and has_few_parts and not is_fp8:
        return by_single_warps
    if count > 32:
        return Tiling(per_processor=4, warps=2, stages=5 if is_fp8 else 3, merged=8, merge_warps=1)
    if is_fp8:
        return Tiling(tokens=128, stages=5, merged=32)
    if count > 2:
        return Tiling(per_processor=3, merged=64, merge_warps=4)
    return Tiling(per_processor=4, warps=2, merged=64, merge_warps=4)


@dataclass(frozen=True)
class Spans:
    """Span 2i is the prefix of the run that sequence i leads, if it leads one. Span 2i + 1 is its own rest."""

    lengths: Tensor  # [sequences]
    leaders: Tensor  # [sequences]
    prefixes: Tensor  # [sequences] in tokens
    bounds: Tensor  # [2 x the most sequences + 1] in tiles
    rows: int
    window: int | None
    tiling: Tiling


def find_spans(
    table: Tensor, lengths: Tensor, cache: Cache, queries: int, most: int, window: int | None = None
) -> Spans:
    """Find the spans for all layers of a step that have this `table` and `window`.

    A key/value head has `queries` query heads, and no step has more than `most` sequences.
    """
    count = len(lengths)
    most = triton.next_power_of_2(most)
    tiling = _tiling(cache, count)
    shared = lengths.new_empty(count)
    leaders = lengths.new_empty(count)
    prefixes = lengths.new_empty(count)
    bounds = lengths.new_empty(2 * most + 1)
    rows = max(tiling.rows, triton.next_power_of_2(queries))
    block_tokens = cache.entries.shape[2]
    _compare[(count,)](shared, table, lengths, table.stride(0), block_tokens, window, _COMPARED)
    _lay_out[(1,)](
        leaders, prefixes, bounds, shared, lengths, count, rows // queries, block_tokens, window, tiling.tokens, most
    )
    return Spans(lengths, leaders, prefixes, bounds, rows, window, tiling)


def paged_attention(
    query: Tensor,
    cache: Cache,
    table: Tensor,
    spans: Spans,
    scale: float,
    sinks: Tensor | None,
    output: Tensor,
    are_new: bool = True,
) -> None:
    """Write the attention of each sequence's one `query` into `output`. Both are [sequences, heads, size].

    `table` has each sequence's blocks. Unless the spans `are_new`, they are read while the kernel before this one ends.
    """
    count = len(spans.lengths)
    _, heads, size = query.shape
    groups = cache.entries.shape[1]
    tiling = spans.tiling
    workers = max(count_processors(query.device) * tiling.per_processor // groups, 1)  # for each group
    # A worker's part of a span has the sum of their numbers, which no other part has.
    parts = query.new_empty(2 * count + workers, groups, spans.rows, size, dtype=torch.float32)
    normalizers = parts.new_empty(parts.shape[:3])
    common = parts, normalizers, spans.bounds, spans.leaders, count
    sizes = workers, groups, heads // groups, spans.rows, size, max(triton.next_power_of_2(size), 16)
    _attend[groups, workers](
        *common,
        query,
        *cache,
        table,
        spans.lengths,
        spans.prefixes,
        scale,
        spans.window,
        query.stride(0),
        table.stride(0),
        cache.layout,
        len(spans.bounds) - 1,
        tiling.tokens,
        tiling.stages,
        *sizes,
        num_warps=tiling.warps,
        maxnreg=min(_REGISTERS // (32 * tiling.warps * tiling.per_processor) // 8 * 8, 255),  # so that all run at once
        **chaining_options(query.device, not are_new),
    )
    _merge[count, heads](
        *common,
        output,
        sinks,
        cache.scales is not None,
        tiling.merged,
        *sizes,
        num_warps=tiling.merge_warps,
        **chaining_options(query.device),
    )


@triton.jit
def _compare(
    shared: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    STRIDE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
    COMPARED: tl.constexpr,
) -> None:
    """Count the leading blocks that each sequence shares with the one before it. Its newest token is never in one."""
    sequence = tl.program_id(0)
    length = tl.load(lengths + sequence)
    length_before = tl.load(lengths + sequence - 1, sequence > 0, 0)
    same = tl.maximum(tl.minimum(length, length_before) - 1, 0) // BLOCK_TOKENS
    if WINDOW is not None:
        same = tl.where(tl.maximum(length, length_before) > WINDOW, 0, same)
    start = 0
    while start < same:
        column = start + tl.arange(0, COMPARED)
        entries = table + sequence * STRIDE + column
        is_old = column < same
        same = tl.min(tl.where(tl.load(entries, is_old, 0) != tl.load(entries - STRIDE, is_old, 0), column, same))
        start += COMPARED
    tl.store(shared + sequence, same)


@triton.jit(do_not_specialize=["count"])
def _lay_out(
    leaders: tl.tensor,
    prefixes: tl.tensor,
    bounds: tl.tensor,
    shared: tl.tensor,
    lengths: tl.tensor,
    count: tl.int32,
    LONGEST_RUN: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """Write the `leaders`, `prefixes` and `bounds` of `Spans`."""
    sequence = tl.arange(0, MOST)
    is_valid = sequence < count
    joint = _joint(shared, sequence, count)
    prefix = tl.maximum(joint, _joint(shared, sequence + 1, count)) * BLOCK_TOKENS
    first = tl.associative_scan(tl.where(joint == 0, sequence, 0), 0, _larger)
    leader = sequence - (sequence - first) % LONGEST_RUN
    length = tl.load(lengths + sequence, is_valid, 0)
    rest_tiles = tl.cdiv(length - _start_of_rest(prefix, length, WINDOW), TILE)
    ends = tl.cumsum(tl.where(leader == sequence, tl.cdiv(prefix, TILE), 0) + rest_tiles, 0)
    tl.store(leaders + sequence, leader, is_valid)
    tl.store(prefixes + sequence, prefix, is_valid)
    tl.store(bounds, 0)
    tl.store(bounds + 2 * sequence + 1, ends - rest_tiles)
    tl.store(bounds + 2 * sequence + 2, ends)


@triton.jit
def _joint(shared: tl.tensor, sequence: tl.tensor, count: tl.int32) -> tl.tensor:
    """Return the number of blocks by which each sequence joins the run of the one before it, or 0.

    Two groups may share a little too, such as a system prompt. So only a local maximum joins two sequences.
    """
    here = tl.load(shared + sequence, sequence < count, 0)
    after = tl.load(shared + sequence + 1, sequence + 1 < count, 0)
    before = tl.load(shared + sequence - 1, (sequence > 0) & (sequence < count), 0)
    return tl.where((here >= before) & (here >= after), here, 0)


@triton.jit
def _start_of_rest(prefix: tl.tensor, length: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    start = prefix
    if WINDOW is not None:
        start = tl.maximum(prefix, length - WINDOW)
    return start


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit(do_not_specialize=["count"])
def _attend(
    parts: tl.tensor,
    normalizers: tl.tensor,
    bounds: tl.tensor,
    leaders: tl.tensor,
    count: tl.int32,
    query: tl.tensor,
    entries: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    prefixes: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    LAYOUT: tl.constexpr,
    SPANS: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
    WORKERS: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """Attend over one worker's tiles for one key/value group, and write a part for each span that they touch."""
    group = tl.program_id(0).to(tl.int64)
    worker = tl.program_id(1)
    row = tl.arange(0, ROWS)
    column = tl.arange(0, PADDED)[None, :]
    starts = tl.load(bounds + tl.arange(0, SPANS))
    tiles = tl.load(bounds + 2 * count)
    first = worker * tl.cdiv(tiles, WORKERS)
    tile = first
    last = tl.minimum(tile + tl.cdiv(tiles, WORKERS), tiles)
    while tile < last:
        span = tl.sum((starts <= tile).to(tl.int32)) - 1
        sequence = span // 2
        is_rest = span % 2 == 1
        next_tile = tl.minimum(tl.load(bounds + span + 1), last)
        prefix = tl.load(prefixes + sequence)
        length = tl.load(lengths + sequence)
        start = tl.where(is_rest, _start_of_rest(prefix, length, WINDOW), 0) + (tile - tl.load(bounds + span)) * TILE
        end = tl.minimum(start + (next_tile - tile) * TILE, tl.where(is_rest, length, prefix))
        member = sequence + row // QUERIES
        is_asking = tl.where(is_rest, row < QUERIES, tl.load(leaders + member, member < count, -1) == sequence)
        heads = member * QUERY_STRIDE + (group * QUERIES + row % QUERIES) * SIZE
        blocks = table + sequence * TABLE_STRIDE
        if IS_CHAINED and scales is not None:  # noqa: SIM102  # this one is decided as the kernel compiles
            if tile == first:
                _prefetch_tokens(entries, scales, blocks, group, start, end, LAYOUT, SIZE)
        take_over(IS_CHAINED)
        queries = tl.load(query + heads[:, None] + column, (member < count)[:, None] & (column < SIZE), 0)
        mean, normalizer = attend_to_cache(
            queries, entries, scales, blocks, group, start, end, None, None, SCALE, LAYOUT, TILE, SIZE, STAGES
        )
        part = ((span + worker) * GROUPS + group) * ROWS + row
        tl.store(parts + part[:, None] * SIZE + column, mean, is_asking[:, None] & (column < SIZE))
        tl.store(normalizers + part, normalizer, is_asking)
        tile = next_tile
    take_over(IS_CHAINED)  # in case it had no tile


@triton.jit
def _prefetch_tokens(
    entries: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    group: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    LAYOUT: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token = start + tl.arange(0, _PREFETCHED)
    block = tl.load(blocks + token // LAYOUT[3], token < end, 0).to(tl.int64) * LAYOUT[0]
    place = token % LAYOUT[3]
    for column in tl.static_range(0, SIZE, LINE):
        prefetch(entries + block + group * LAYOUT[1] + place * LAYOUT[2] + column, token < end)
    prefetch(scales + block + (group * LAYOUT[3] + place) * 2, (token < end) & (token % 8 == 0))


@triton.jit(do_not_specialize=["count"])
def _merge(
    parts: tl.tensor,
    normalizers: tl.tensor,
    bounds: tl.tensor,
    leaders: tl.tensor,
    count: tl.int32,
    output: tl.tensor,
    sinks: tl.tensor,
    IS_ROTATED: tl.constexpr,
    MERGED: tl.constexpr,
    WORKERS: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """Merge the parts of one head of one sequence. A sequence of no length, which pads a graph's batch, gets zeros."""
    sequence = tl.program_id(0)
    head = tl.program_id(1)
    column = tl.arange(0, PADDED)
    leader = tl.load(leaders + sequence)
    share = tl.maximum(tl.cdiv(tl.load(bounds + 2 * count), WORKERS), 1)
    first_shared, shared_parts = _parts(bounds, 2 * leader, share)
    first_rest, rest_parts = _parts(bounds, 2 * sequence + 1, share)
    peak = float("-inf")
    mass = 0.0
    if sinks is not None:
        peak = tl.load(sinks + head).to(tl.float32) * LOG2_E
        mass = 1.0
    take_over(IS_CHAINED, "before")
    total = tl.zeros([PADDED], tl.float32)
    for start in range(0, shared_parts + rest_parts, MERGED):
        index = start + tl.arange(0, MERGED)
        is_valid = index < shared_parts + rest_parts
        row = tl.where(index < shared_parts, sequence - leader, 0) * QUERIES + head % QUERIES
        part = (
            (index + tl.where(index < shared_parts, first_shared, first_rest - shared_parts)) * GROUPS + head // QUERIES
        ) * ROWS
        normalizer = tl.load(normalizers + part + row, is_valid, float("-inf"))
        values = tl.load(parts + (part + row)[:, None] * SIZE + column, is_valid[:, None] & (column < SIZE), 0)
        higher = tl.maximum(peak, tl.max(normalizer))
        weights = tl.exp2(normalizer - higher)
        fading = tl.exp2(peak - higher)
        total = total * fading + tl.sum(values * weights[:, None], 0)
        peak = higher
        mass = mass * fading + tl.sum(weights)
    if IS_ROTATED:
        total = tl.reshape(rotate(total[None, :]), [PADDED])
    target = output + (sequence * GROUPS * QUERIES + head) * SIZE + column
    tl.store(target, total / tl.where(mass == 0, 1.0, mass), column < SIZE)


@triton.jit
def _parts(bounds: tl.tensor, span: tl.tensor, share: tl.tensor) -> tl.tuple:
    """Return the number of a span's first part, and how many parts it has."""
    start = tl.load(bounds + span)
    end = tl.load(bounds + span + 1)
    return span + start // share, tl.where(end > start, (end - 1) // share - start // share + 1, 0)
