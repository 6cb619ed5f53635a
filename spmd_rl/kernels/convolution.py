"""A recurrent layer's short causal convolution, with its SiLU, over a row of segments. A tail goes on from its prefix.

It computes in fp32 and rounds once. Nothing is added atomically, so the results are the same each time.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from spmd_rl.kernels.constants import UNIT_EPS
from spmd_rl.kernels.plain import AutogradContext

type Ints = NDArray[np.int64]

_VALUES = 1024  # in one step of a block of threads: 16 bytes for each thread
_COLUMNS = 128  # of those, where no norm decides it
_TOKENS = 64  # over which such a block sums the weights' gradients

# The columns of `link_tokens`
_BEFORE = tl.constexpr(0)  # how many tokens of its segment precede it
_SEEN = tl.constexpr(1)  # the same, with those of the prefix
_PREFIX_END = tl.constexpr(2)
_AFTER = tl.constexpr(3)  # how many tokens of its segment follow it
_TAILS = tl.constexpr(4)  # how many segments have its own as their prefix
_LINKS = tl.constexpr(5)


class Part(NamedTuple):
    """Neighbouring channels that make one output."""

    width: int
    unit_size: int = 0  # if given, each head of this size is scaled to a length of 1


def link_tokens(bounds: Ints, prefixes: Ints) -> NDArray[np.int32]:
    """Return a row for each token, from which the kernels find the tokens before and after it in its sequences.

    `prefixes` has the segment that each one goes on from, or -1. Those that go on from one follow it directly.
    """
    lengths = np.diff(bounds)
    segment = np.repeat(np.arange(len(lengths)), lengths)
    before = np.arange(bounds[-1]) - bounds[segment]
    prefix_lengths = np.where(prefixes < 0, 0, lengths[prefixes])
    tails = np.bincount(prefixes[prefixes >= 0], minlength=len(lengths))
    seen = before + prefix_lengths[segment]
    after = lengths[segment] - 1 - before
    return np.stack([before, seen, bounds[prefixes + 1][segment], after, tails[segment]], 1).astype(np.int32)


def convolve(
    mixed: Tensor, weight: Tensor, bias: Tensor | None, links: Tensor, parts: list[Part], places: Tensor | None = None
) -> tuple[Tensor, ...]:
    """Return a contiguous [tokens, width] for each part. With `places`, each token goes to the row that it has there.

    `mixed` is [tokens, channels], and may be some columns of a wider tensor. `weight` is [channels, 1, taps].
    """
    return _Convolve.apply(mixed, weight, bias, links, parts, places)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        mixed: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        links: Tensor,
        parts: list[Part],
        places: Tensor | None,
    ) -> tuple[Tensor, ...]:
        count = len(mixed)
        ctx.save_for_backward(mixed, weight, bias, links, places)
        ctx.cuts = _cut(mixed, weight, parts)
        outputs = []
        for blocks, first, sizes in ctx.cuts:
            output = mixed.new_empty(count, sizes["WIDTH"])
            grid = (triton.cdiv(count, _TOKENS), blocks)
            _forward[grid](output, mixed, weight, bias, links, places, count, first, **sizes)
            outputs.append(output)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: AutogradContext, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        mixed, weight, bias, links, places = ctx.saved_tensors
        count, channels = mixed.shape
        taps = weight.shape[2]
        runs = triton.cdiv(count, _TOKENS)
        d_totals = mixed.new_empty(count, channels)  # of the sums before their SiLU
        sums = mixed.new_empty(runs, taps + (bias is not None), channels, dtype=torch.float32)
        for d_output, (blocks, first, sizes) in zip(d_outputs, ctx.cuts, strict=True):
            inputs = d_output.contiguous(), mixed, weight, bias, links, places
            _total_gradients[runs, blocks](d_totals, sums, *inputs, count, first, channels, **sizes)

        d_mixed = torch.empty_like(d_totals)
        grid = (runs, triton.cdiv(channels, _COLUMNS))
        _input_gradients[grid](
            d_mixed, d_totals, weight, links, count, channels, taps, _TOKENS, _VALUES // _COLUMNS, _COLUMNS
        )
        d_weight = d_bias = None
        if any(ctx.needs_input_grad[1:3]):
            total = sums.sum(0).to(weight.dtype)
            d_weight = total[:taps].T.contiguous().view(weight.shape)
            if bias is not None:
                d_bias = total[taps]
        return d_mixed, d_weight, d_bias, None, None, None


def _cut(mixed: Tensor, weight: Tensor, parts: list[Part]) -> list[tuple[int, int, dict[str, int]]]:
    """Return for each part its number of blocks of columns, its first channel, and the kernels' constants."""
    cuts = []
    first = 0
    for part in parts:
        size = part.unit_size or _COLUMNS
        columns = triton.next_power_of_2(size)
        sizes = {
            "STRIDE": mixed.stride(0),
            "WIDTH": part.width,
            "SIZE": size,
            "IS_UNIT": part.unit_size > 0,
            "TAPS": weight.shape[2],
            "TOKENS": _TOKENS,
            "ROWS": min(max(_VALUES // columns, 1), _TOKENS),
            "COLUMNS": columns,
        }
        cuts.append((triton.cdiv(part.width, size), first, sizes))
        first += part.width
    return cuts


# In the kernels, the tuples `weights` and `inputs` begin with the token's own, and then go back in the sequence.


@triton.jit(do_not_specialize=["count"])
def _forward(
    output: tl.tensor,
    mixed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    links: tl.tensor,
    places: tl.tensor | None,
    count: tl.int32,
    first: tl.int32,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    IS_UNIT: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column, is_column = _columns(WIDTH, SIZE, COLUMNS)
    weights = _weights(weight, first + column, is_column, TAPS)
    offset = 0.0 if bias is None else tl.load(bias + first + column, is_column, 0).to(tl.float32)
    for step in range(0, TOKENS, ROWS):
        token = tl.program_id(0).to(tl.int64) * TOKENS + step + tl.arange(0, ROWS)[:, None]
        is_token = token < count
        inputs = _inputs(mixed + first + column, links, token, is_token, is_column, STRIDE, TAPS)
        total = _weigh(inputs, weights, TAPS) + offset
        values = total * tl.sigmoid(total)
        if IS_UNIT:
            values *= _inverse_length(values)
        row = token if places is None else tl.load(places + token, is_token, 0)
        tl.store(output + row * WIDTH + column, values, is_token & is_column)


@triton.jit(do_not_specialize=["count"])
def _total_gradients(
    d_totals: tl.tensor,
    sums: tl.tensor,
    d_output: tl.tensor,
    mixed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor | None,
    links: tl.tensor,
    places: tl.tensor | None,
    count: tl.int32,
    first: tl.int32,
    CHANNELS: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    IS_UNIT: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Go back through the norm and the SiLU, and sum this run's part of the gradients of the weights and the bias."""
    run = tl.program_id(0).to(tl.int64)
    column, is_column = _columns(WIDTH, SIZE, COLUMNS)
    weights = _weights(weight, first + column, is_column, TAPS)
    offset = 0.0 if bias is None else tl.load(bias + first + column, is_column, 0).to(tl.float32)
    d_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    d_weights = (d_bias,) * TAPS
    for step in range(0, TOKENS, ROWS):
        token = run * TOKENS + step + tl.arange(0, ROWS)[:, None]
        is_token = token < count
        row = token if places is None else tl.load(places + token, is_token, 0)
        slopes = tl.load(d_output + row * WIDTH + column, is_token & is_column, 0).to(tl.float32)
        inputs = _inputs(mixed + first + column, links, token, is_token, is_column, STRIDE, TAPS)
        total = _weigh(inputs, weights, TAPS) + offset
        share = tl.sigmoid(total)
        if IS_UNIT:
            scale = _inverse_length(total * share)
            unit = total * share * scale
            slopes = (slopes - unit * tl.sum(slopes * unit, 1, keep_dims=True)) * scale
        slopes *= share * (1 + total * (1 - share))
        tl.store(d_totals + token * CHANNELS + first + column, slopes, is_token & is_column)
        d_bias += slopes
        added = ()
        for lag in tl.static_range(TAPS):
            added += (d_weights[lag] + slopes * inputs[lag],)  # type: ignore[assignment]
        d_weights = added

    sums += run * (TAPS + (bias is not None)) * CHANNELS + first + column
    for lag in tl.static_range(TAPS):
        tl.store(sums + (TAPS - 1 - lag) * CHANNELS, tl.sum(d_weights[lag], 0, keep_dims=True), is_column)
    if bias is not None:
        tl.store(sums + TAPS * CHANNELS, tl.sum(d_bias, 0, keep_dims=True), is_column)


@triton.jit(do_not_specialize=["count"])
def _input_gradients(
    d_mixed: tl.tensor,
    d_totals: tl.tensor,
    weight: tl.tensor,
    links: tl.tensor,
    count: tl.int32,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each token gathers from those that saw it. The last tokens of a prefix were seen from each of its tails."""
    column, is_column = _columns(CHANNELS, COLUMNS, COLUMNS)
    weights = _weights(weight, column, is_column, TAPS)
    d_totals += column
    start = tl.program_id(0).to(tl.int64) * TOKENS
    own = start + tl.arange(0, TOKENS)
    is_near_end = tl.load(links + own * _LINKS + _AFTER, own < count, TAPS) < TAPS - 1
    most_tails = tl.max(tl.load(links + own * _LINKS + _TAILS, is_near_end, 0))
    for step in range(0, TOKENS, ROWS):
        token = start + step + tl.arange(0, ROWS)[:, None]
        is_token = token < count
        after = tl.load(links + token * _LINKS + _AFTER, is_token, 0)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for lag in tl.static_range(TAPS):
            slopes = tl.load(d_totals + (token + lag) * CHANNELS, (token + lag < count) & is_column, 0)
            total += tl.where(lag <= after, slopes.to(tl.float32), 0.0) * weights[lag]

        tail_start = token + after + 1
        for tail in range(most_tails):
            has_tail = tail < tl.load(links + token * _LINKS + _TAILS, is_token & (after < TAPS - 1), 0)
            length = tl.load(links + tail_start * _LINKS + _AFTER, has_tail, -1) + 1
            for lag in tl.static_range(1, TAPS):
                within = lag - 1 - after
                is_reached = (within >= 0) & (within < length) & is_column
                slopes = tl.load(d_totals + (tail_start + within) * CHANNELS, is_reached, 0)
                total += slopes.to(tl.float32) * weights[lag]
            tail_start += length
        tl.store(d_mixed + token * CHANNELS + column, total, is_token & is_column)


@triton.jit
def _columns(WIDTH: tl.constexpr, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    within = tl.arange(0, COLUMNS)[None, :]
    column = tl.program_id(1) * SIZE + within
    return column, (within < SIZE) & (column < WIDTH)


@triton.jit
def _weights(weight: tl.tensor, channel: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    weights = ()
    for lag in tl.static_range(TAPS):
        values = tl.load(weight + channel * TAPS + TAPS - 1 - lag, mask, 0)
        weights += (values.to(tl.float32),)  # type: ignore[assignment]
    return weights


@triton.jit
def _inputs(
    columns: tl.tensor,
    links: tl.tensor,
    token: tl.tensor,
    is_token: tl.tensor,
    is_column: tl.tensor,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    before = tl.load(links + token * _LINKS + _BEFORE, is_token, 0)
    seen = tl.load(links + token * _LINKS + _SEEN, is_token, 0)
    prefix_end = tl.load(links + token * _LINKS + _PREFIX_END, is_token, 0)
    inputs = (tl.load(columns + token * STRIDE, is_token & is_column, 0).to(tl.float32),)
    for lag in tl.static_range(1, TAPS):
        earlier = tl.where(lag <= before, token, prefix_end + before) - lag
        values = tl.load(columns + earlier * STRIDE, (lag <= seen) & is_column, 0)
        inputs += (values.to(tl.float32),)  # type: ignore[assignment]
    return inputs


@triton.jit
def _weigh(inputs: tl.tuple, weights: tl.tuple, TAPS: tl.constexpr) -> tl.tensor:
    total = inputs[0] * weights[0]
    for lag in tl.static_range(1, TAPS):
        total += inputs[lag] * weights[lag]
    return total


@triton.jit
def _inverse_length(heads: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(heads * heads, 1, keep_dims=True) + UNIT_EPS)
