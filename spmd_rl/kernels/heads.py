"""All that lies between a QKV projection and attention, for the trainer and the generator alike.

The projection gives each key/value group's query heads, then its key, then its value. One kernel sorts them,
normalizes and rotates the queries and keys, and writes a cache. It computes in fp32 and rounds once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.cache import Cache, rotate_halves, store_in_cache
from spmd_rl.kernels.chaining import chaining_options, take_over
from spmd_rl.kernels.norm import add_offset
from spmd_rl.kernels.partial_sums import weight_gradient
from spmd_rl.kernels.plain import AutogradContext

_VALUES = 2048  # of half heads, in one block of threads
_ROTATED_VALUES = 1024  # the same for an int8 cache, where a thread has more to do for each
_TOKENS = 16  # over which such a block sums the norms' gradients


class HeadNorms(NamedTuple):
    """The RMSNorms of the query heads and of the key heads."""

    query_weight: Tensor
    key_weight: Tensor
    eps: float
    offset: int = 0  # is added to the weights


class CacheSlots(NamedTuple):
    """Where the keys and values are to be cached."""

    cache: Cache
    slots: Tensor  # of the first tokens; -1 for a token that has none


_NO_NORMS = (None, None, 0.0, 0)  # the kernels' arguments in place of a `HeadNorms`


def split_heads(
    mixed: Tensor,
    groups: int,
    table: Tensor,
    norms: HeadNorms | None,
    positions: Tensor | None = None,
    into: CacheSlots | None = None,
    is_by_group: bool = True,
) -> tuple[Tensor, ...]:
    """Return the queries, keys and values, each [tokens, heads, size]. With `into`, only the queries are written.

    A row of `table` has cosines and then sines. There is a row for each position, or without `positions` each token.
    Unless `mixed` `is_by_group`, it has all queries, then all keys, then all values.
    """
    size = table.shape[1]
    queries = mixed.shape[1] // (groups * size) - 2
    if is_by_group:
        heads = mixed.view(len(mixed), groups, -1).split([queries * size, size, size], 2)
    else:
        parts = mixed.split([groups * queries * size, groups * size, groups * size], 1)
        heads = tuple(part.unflatten(1, (groups, -1)) for part in parts)
    return _launch(heads, table, norms, positions, into)


def cache_heads(query: Tensor, key: Tensor, value: Tensor, into: CacheSlots) -> Tensor:
    """Write finished keys and values into the cache, and return the queries. All are [tokens, heads, size].

    For an int8 cache, the queries come back rotated and in fp16.
    """
    by_group = query.reshape(len(query), key.shape[1], -1)
    return _launch((by_group, key, value), None, None, None, into)[0]


def _launch(
    heads: tuple[Tensor, ...],
    table: Tensor | None,
    norms: HeadNorms | None,
    positions: Tensor | None,
    into: CacheSlots | None,
) -> tuple[Tensor, ...]:
    """The `heads` are the queries, keys and values, each [tokens, groups, the group's columns]."""
    query, key, value = heads
    count, groups, size = key.shape
    queries = query.shape[2] // size
    dtype = query.dtype
    values = _VALUES
    cache_arguments: tuple[object, ...] = (None, None, None, 0, None)
    if into is not None:
        cache, slots = into
        cache_arguments = (*cache, slots, len(slots), cache.layout)
        if cache.scales is not None:
            dtype = torch.float16
            values = _ROTATED_VALUES
            if count <= 2:  # more blocks of threads, each of which ends sooner
                values = max(values // 4, size // 2)
    parts, sizes = _sizes(groups, queries, size, values)
    ordered = query.new_empty(count, groups * (queries + 2), size, dtype=dtype)
    strides = (*query.stride()[:2], *key.stride()[:2], *value.stride()[:2])
    chaining = chaining_options(query.device, positions is not None)  # a table by token may only just have been written
    _forward[count, parts](
        *heads, ordered, positions, table, *(norms or _NO_NORMS), *cache_arguments, strides, **sizes, **chaining
    )
    return ordered.split([groups * queries, groups, groups], 1)


def split_heads_with_gradients(
    mixed: Tensor, groups: int, table: Tensor, norms: HeadNorms | None
) -> tuple[Tensor, ...]:
    """Do what `split_heads` does with a row of `table` for each token, and have a backward pass."""
    return _SplitHeads.apply(mixed, groups, table, *(norms or _NO_NORMS))


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        mixed: Tensor,
        groups: int,
        table: Tensor,
        query_norm: Tensor | None,
        key_norm: Tensor | None,
        eps: float,
        offset: int,
    ) -> tuple[Tensor, ...]:
        ctx.eps_and_offset = eps, offset
        ctx.parts, ctx.sizes = _sizes(groups, mixed.shape[1] // (groups * table.shape[1]) - 2, table.shape[1])
        if query_norm is None or key_norm is None:  # only the norms' gradients need `mixed`
            ctx.save_for_backward(None, table, None, None)
            return split_heads(mixed, groups, table, None)
        ctx.save_for_backward(mixed, table, query_norm, key_norm)
        ctx.norms = query_norm, key_norm  # a saved tensor may come back without its attributes
        return split_heads(mixed, groups, table, HeadNorms(query_norm, key_norm, eps, offset))

    @staticmethod
    def backward(ctx: AutogradContext, d_query: Tensor, d_key: Tensor, d_value: Tensor) -> tuple[Tensor | None, ...]:
        mixed, table, query_norm, key_norm = ctx.saved_tensors
        count, size = table.shape
        d_mixed = d_query.new_empty(count, (d_query.shape[1] + d_key.shape[1] + d_value.shape[1]) * size)
        runs = triton.cdiv(count, _TOKENS)
        sums = None  # each block of threads' part of the two norms' gradients
        if mixed is not None:
            sums = table.new_empty(runs * ctx.parts, 2, size, dtype=torch.float32)
        d_heads = d_query.contiguous(), d_key.contiguous(), d_value.contiguous()
        _backward[runs, ctx.parts](
            d_mixed,
            sums,
            *d_heads,
            mixed,
            table,
            query_norm,
            key_norm,
            *ctx.eps_and_offset,
            count,
            _TOKENS,
            **ctx.sizes,
        )
        d_query_norm = d_key_norm = None
        if sums is not None:
            d_query_norm, d_key_norm = map(weight_gradient, ctx.norms, sums.unbind(1))
        return d_mixed, None, None, d_query_norm, d_key_norm, None, None


def _sizes(groups: int, queries: int, size: int, values: int = _VALUES) -> tuple[int, dict[str, int]]:
    """Return into how many blocks of threads a token's heads are cut, and the kernels' constants."""
    heads = groups * (queries + 2)
    columns = triton.next_power_of_2(size // 2)
    rows = min(triton.next_power_of_2(heads), values // columns)
    sizes = {"GROUPS": groups, "QUERIES": queries, "HALF": size // 2, "ROWS": rows, "COLUMNS": columns}
    return triton.cdiv(heads, rows), sizes


# In the kernels, a head is in two halves, `first` and `second`, which RoPE rotates against each other.
# A head's `kind` is below 0 for a query, 0 for a key, and 1 for a value, which is neither normalized nor rotated.


@triton.jit(do_not_specialize=["slot_count"])
def _forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    ordered: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    entries: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    slot_count: tl.int32,
    LAYOUT: tl.constexpr,
    STRIDES: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """`STRIDES` has those of a token and of a group, in `query`, `key` and `value`."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    group = head // (QUERIES + 2)
    kind = head % (QUERIES + 2) - QUERIES
    column = tl.arange(0, COLUMNS)[None, :]
    is_valid = (group < GROUPS) & (column < HALF)
    query += token * STRIDES[0] + group * STRIDES[1] + (QUERIES + kind) * 2 * HALF
    key += token * STRIDES[2] + group * STRIDES[3]
    value += token * STRIDES[4] + group * STRIDES[5]
    source = tl.where(kind < 0, query, tl.where(kind == 0, key, value))
    if table is not None:
        cos, sin = _angles(table, token if positions is None else tl.load(positions + token), column, kind, HALF)
    if query_norm is not None:
        first_weights = _weights(query_norm, key_norm, column, kind, column < HALF, OFFSET)
        second_weights = _weights(query_norm, key_norm, column + HALF, kind, column < HALF, OFFSET)
    if entries is not None:
        slot = tl.load(slots + token, token < slot_count, -1)
    take_over(IS_CHAINED, "before")
    first, second = _halves(source + column, is_valid, HALF)
    if query_norm is not None:
        scale = _scale(first, second, kind, EPS, HALF)
        first = first * scale * first_weights
        second = second * scale * second_weights
    if table is not None:
        first, second = first * cos - second * sin, second * cos + first * sin
    if scales is not None:
        first, second = rotate_halves(first, second)

    place = tl.where(kind < 0, (group + 1) * QUERIES + kind, (QUERIES + kind) * GROUPS + group)
    target = ordered + (token * GROUPS * (QUERIES + 2) + place) * 2 * HALF + column
    if entries is None:
        _store(target, first, second, is_valid, HALF)
    else:
        _store(target, first, second, is_valid & (kind < 0), HALF)
        is_cached = (group < GROUPS) & (kind >= 0) & (slot >= 0)
        store_in_cache(entries, scales, slot, group, kind, first, second, is_cached, LAYOUT, HALF)


@triton.jit(do_not_specialize=["count"])
def _backward(
    d_mixed: tl.tensor,
    sums: tl.tensor,
    d_query: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    mixed: tl.tensor,
    table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    count: tl.int32,
    TOKENS: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    group = head // (QUERIES + 2)
    kind = head % (QUERIES + 2) - QUERIES
    column = tl.arange(0, COLUMNS)[None, :]
    is_valid = (group < GROUPS) & (column < HALF)
    first_sum = tl.zeros([ROWS, COLUMNS], tl.float32)
    second_sum = tl.zeros([ROWS, COLUMNS], tl.float32)
    for token in range(run * TOKENS, tl.minimum(run * TOKENS + TOKENS, count)):
        token_group = token * GROUPS + group
        place = (token * GROUPS * (QUERIES + 2) + head) * 2 * HALF + column
        others = tl.where(kind == 0, d_key, d_value) + token_group * 2 * HALF
        source = tl.where(kind < 0, d_query + ((token_group + 1) * QUERIES + kind) * 2 * HALF, others)
        d_first, d_second = _halves(source + column, is_valid, HALF)
        cos, sin = _angles(table, token, column, kind, HALF)
        d_first, d_second = d_first * cos + d_second * sin, d_second * cos - d_first * sin
        if mixed is not None:
            first, second = _halves(mixed + place, is_valid, HALF)
            scale = _scale(first, second, kind, EPS, HALF)
            first = first * scale
            second = second * scale
            first_sum = first_sum + d_first * first
            second_sum = second_sum + d_second * second
            d_first *= _weights(query_norm, key_norm, column, kind, column < HALF, OFFSET)
            d_second *= _weights(query_norm, key_norm, column + HALF, kind, column < HALF, OFFSET)
            along = tl.where(kind > 0, 0.0, tl.sum(d_first * first + d_second * second, 1, keep_dims=True) / (2 * HALF))
            d_first = (d_first - first * along) * scale
            d_second = (d_second - second * along) * scale
        _store(d_mixed + place, d_first, d_second, is_valid, HALF)
    if mixed is not None:
        for norm in tl.static_range(2):
            has_this_norm = kind == 0 if norm else kind < 0
            first = tl.sum(tl.where(has_this_norm, first_sum, 0.0), 0, keep_dims=True)
            second = tl.sum(tl.where(has_this_norm, second_sum, 0.0), 0, keep_dims=True)
            target = sums + ((run * tl.num_programs(1) + tl.program_id(1)) * 2 + norm) * 2 * HALF + column
            _store(target, first, second, column < HALF, HALF)


@triton.jit
def _scale(first: tl.tensor, second: tl.tensor, kind: tl.tensor, EPS: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    squares = tl.sum(first * first + second * second, 1, keep_dims=True)
    return tl.where(kind > 0, 1.0, tl.rsqrt(squares / (2 * HALF) + EPS))


@triton.jit
def _weights(
    query: tl.tensor, key: tl.tensor, column: tl.tensor, kind: tl.tensor, mask: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    weights = tl.where(kind < 0, tl.load(query + column, mask, 0), tl.load(key + column, mask, 0))
    return tl.where(kind > 0, 1.0, add_offset(weights.to(tl.float32), OFFSET))


@triton.jit
def _angles(table: tl.tensor, row: tl.tensor, column: tl.tensor, kind: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    cos, sin = _halves(table + row * 2 * HALF + column, column < HALF, HALF)
    return tl.where(kind > 0, 1.0, cos), tl.where(kind > 0, 0.0, sin)


@triton.jit
def _halves(source: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.load(source, mask, 0).to(tl.float32), tl.load(source + HALF, mask, 0).to(tl.float32)


@triton.jit
def _store(target: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(target, first, mask)
    tl.store(target + HALF, second, mask)
