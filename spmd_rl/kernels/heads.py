"""All that lies between a QKV projection and attention, for the trainer and the generator alike.

The projection gives each key/value group's query heads, then its key, then its value. One kernel sorts them,
normalizes and rotates the queries and keys, and writes a cache. It computes in fp32 and rounds once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chained, take_over

_VALUES = 2048  # of half heads, in one block of threads
_TOKENS = 16  # over which such a block sums the norms' gradients

type Norms = tuple[Tensor, Tensor, float]  # the queries' weight, the keys', and epsilon


def heads(
    mixed: Tensor,
    groups: int,
    table: Tensor,
    norms: Norms | None,
    positions: Tensor | None = None,
    into: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """The queries, keys and values, each [tokens, heads, size]. A row of `table` has cosines and then sines.

    Those are a position's, or without `positions` a token's.
    `into` is a cache [blocks, groups, tokens, key and value] and the first tokens' slots in it, -1 for none.
    """
    ordered, (parts, sizes) = torch.empty_like(mixed), _sizes(mixed, groups, table)
    cache, slots = into or (None, None)
    _forward[len(mixed), parts](
        mixed,
        ordered,
        positions,
        table,
        *(norms or (None, None, 0.0)),
        cache,
        slots,
        0 if slots is None else len(slots),
        *((0, 0, 0, 0) if cache is None else (*cache.stride()[:3], cache.shape[2])),
        **sizes,
        **chained(mixed.device, positions is not None),  # a table by token may have only just been written
    )
    return ordered.view(len(mixed), -1, table.shape[1]).split([groups * sizes["QUERIES"], groups, groups], 1)


def trained_heads(mixed: Tensor, groups: int, table: Tensor, norms: Norms | None) -> tuple[Tensor, ...]:
    """The same with gradients."""
    return _Heads.apply(mixed, groups, table, *(norms or (None, None, 0.0)))


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, groups: int, table: Tensor, *norms: Any) -> Any:
        *weights, ctx.eps = norms
        has_norms, ctx.sizes = weights[0] is not None, _sizes(mixed, groups, table)
        ctx.save_for_backward(mixed if has_norms else None, table, *weights)
        return heads(mixed, groups, table, norms if has_norms else None)

    @staticmethod
    def backward(ctx: Any, *d_heads: Tensor) -> Any:
        (mixed, table, *weights), (parts, sizes) = ctx.saved_tensors, ctx.sizes
        count, size = table.shape
        d_mixed, runs = (
            d_heads[0].new_empty(count, sum(x.shape[1] for x in d_heads) * size),
            triton.cdiv(count, _TOKENS),
        )
        sums = None if mixed is None else table.new_empty(runs * parts, 2, size, dtype=torch.float32)
        given = (each.contiguous() for each in d_heads)
        _backward[runs, parts](d_mixed, sums, *given, mixed, table, *weights, ctx.eps, count, _TOKENS, **sizes)
        d_weights = (None, None) if sums is None else sums.sum(0).to(weights[0].dtype)
        return d_mixed, None, None, *d_weights, None


def _sizes(mixed: Tensor, groups: int, table: Tensor) -> tuple[int, dict[str, int]]:
    """Into how many blocks of threads a token's heads are cut, and the kernels' constants."""
    count, half = mixed.shape[1] // table.shape[1], table.shape[1] // 2
    columns = triton.next_power_of_2(half)
    rows = min(triton.next_power_of_2(count), _VALUES // columns)
    sizes = {"GROUPS": groups, "QUERIES": count // groups - 2, "HALF": half, "ROWS": rows, "COLUMNS": columns}
    return triton.cdiv(count, rows), sizes


@triton.jit(do_not_specialize=["slot_count"])
def _forward(
    mixed: tl.tensor,
    ordered: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    EPS: tl.constexpr,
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
    IS_CHAINED: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    group, kind, column = head // (QUERIES + 2), head % (QUERIES + 2) - QUERIES, tl.arange(0, COLUMNS)[None, :]
    is_held, start = (group < GROUPS) & (column < HALF), token * GROUPS * (QUERIES + 2)
    cos, sin = _angles(table, token if positions is None else tl.load(positions + token), column, kind, HALF)
    if query_norm is not None:
        first_weights = _weights(query_norm, key_norm, column, kind, column < HALF)
        second_weights = _weights(query_norm, key_norm, column + HALF, kind, column < HALF)
    if cache is not None:
        slot = tl.load(slots + token, token < slot_count, -1)
    take_over(IS_CHAINED, "before")
    first, second = _halves(mixed + (start + head) * 2 * HALF + column, is_held, HALF)
    if query_norm is not None:
        scale = _scale(first, second, kind, EPS, HALF)
        first, second = first * scale * first_weights, second * scale * second_weights
    first, second = first * cos - second * sin, second * cos + first * sin

    place = tl.where(kind < 0, (group + 1) * QUERIES + kind, (QUERIES + kind) * GROUPS + group)
    _store(ordered + (start + place) * 2 * HALF + column, first, second, is_held, HALF)
    if cache is not None:
        entry = cache + slot // BLOCK_TOKENS * BLOCK_STRIDE + slot % BLOCK_TOKENS * TOKEN_STRIDE
        is_cached = is_held & (kind >= 0) & (slot >= 0)
        _store(entry + group * GROUP_STRIDE + kind * 2 * HALF + column, first, second, is_cached, HALF)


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
    count: tl.int32,
    TOKENS: tl.constexpr,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    run, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    group, kind, column = head // (QUERIES + 2), head % (QUERIES + 2) - QUERIES, tl.arange(0, COLUMNS)[None, :]
    is_held = (group < GROUPS) & (column < HALF)
    first_sum, second_sum = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for token in range(run * TOKENS, tl.minimum(run * TOKENS + TOKENS, count)):
        own, place = token * GROUPS + group, (token * GROUPS * (QUERIES + 2) + head) * 2 * HALF + column
        others = tl.where(kind == 0, d_key, d_value) + own * 2 * HALF
        source = tl.where(kind < 0, d_query + ((own + 1) * QUERIES + kind) * 2 * HALF, others)
        d_first, d_second = _halves(source + column, is_held, HALF)
        cos, sin = _angles(table, token, column, kind, HALF)
        d_first, d_second = d_first * cos + d_second * sin, d_second * cos - d_first * sin
        if mixed is not None:
            first, second = _halves(mixed + place, is_held, HALF)
            scale = _scale(first, second, kind, EPS, HALF)
            first, second = first * scale, second * scale
            first_sum, second_sum = first_sum + d_first * first, second_sum + d_second * second
            d_first *= _weights(query_norm, key_norm, column, kind, column < HALF)
            d_second *= _weights(query_norm, key_norm, column + HALF, kind, column < HALF)
            along = tl.where(kind > 0, 0.0, tl.sum(d_first * first + d_second * second, 1, keep_dims=True) / (2 * HALF))
            d_first, d_second = (d_first - first * along) * scale, (d_second - second * along) * scale
        _store(d_mixed + place, d_first, d_second, is_held, HALF)
    if mixed is not None:
        for norm in tl.static_range(2):
            is_own = kind == 0 if norm else kind < 0
            first = tl.sum(tl.where(is_own, first_sum, 0.0), 0, keep_dims=True)
            second = tl.sum(tl.where(is_own, second_sum, 0.0), 0, keep_dims=True)
            target = sums + ((run * tl.num_programs(1) + tl.program_id(1)) * 2 + norm) * 2 * HALF + column
            _store(target, first, second, column < HALF, HALF)


# A head's `kind` is below 0 for a query, 0 for a key, and 1 for a value, which these leave as it is.


@triton.jit
def _scale(first: tl.tensor, second: tl.tensor, kind: tl.tensor, EPS: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    squares = tl.sum(first * first + second * second, 1, keep_dims=True)
    return tl.where(kind > 0, 1.0, tl.rsqrt(squares / (2 * HALF) + EPS))


@triton.jit
def _weights(query: tl.tensor, key: tl.tensor, column: tl.tensor, kind: tl.tensor, mask: tl.tensor) -> tl.tensor:
    weights = tl.where(kind < 0, tl.load(query + column, mask, 0), tl.load(key + column, mask, 0))
    return tl.where(kind > 0, 1.0, weights.to(tl.float32))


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
