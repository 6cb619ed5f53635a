"""A layer's projections for one token, with its norms, its activation and its residual sums done on the way.

Such a product only streams its weight. A block of threads takes a few whole rows of that, and loads them while the
kernel before it ends, so the memory has work across the boundary.
"""

import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chaining_options, take_over
from spmd_rl.kernels.int8 import widen
from spmd_rl.kernels.int8_weights import RUN, Int8Weight
from spmd_rl.kernels.narrow_products import apply_gate, weight_rows

# In words of 16 bits, each of which is one value, or two in int8.
_WARP_WORDS = 2048  # of the weight, which a warp holds
_WARP_STEP = 256  # of a row, which a warp takes at one time


def project(
    stream: Tensor,
    norm: Tensor,
    eps: float,
    weight: Tensor | Int8Weight,
    bias: Tensor | None = None,
    is_gated: bool = False,
) -> Tensor:
    """Return the product of the normalized stream, or if `is_gated`, the SiLU of its first half times its second."""
    rows = len(weight.words if isinstance(weight, Int8Weight) else weight)
    output = stream.new_empty(1, rows // 2 if is_gated else rows)
    _launch(output, stream, weight, norm, bias, eps, warps=4)
    return output


def add_projection(stream: Tensor, inputs: Tensor, weight: Tensor | Int8Weight) -> None:
    """Add `inputs @ weight.T` to the stream, in place."""
    _launch(stream, inputs, weight, None, None, 0.0, warps=4 if isinstance(weight, Int8Weight) else 8)


def _launch(
    output: Tensor,
    inputs: Tensor,
    weight: Tensor | Int8Weight,
    norm: Tensor | None,
    bias: Tensor | None,
    eps: float,
    warps: int,
) -> None:
    width = output.shape[1]
    depth = inputs.shape[1]
    rows, words = (weight.words if isinstance(weight, Int8Weight) else weight).shape
    halves = rows // width  # 2 if the product is gated
    step = min(_WARP_STEP * warps, triton.next_power_of_2(words))
    fitting_columns = max(_WARP_WORDS * warps // (words * halves), 1)
    columns = triton.next_power_of_2(fitting_columns + 1) // 2  # rounded down to a power of 2
    options = {"num_warps": max(step // _WARP_STEP, 1), **chaining_options(output.device)}
    blocks = triton.cdiv(width, columns)
    common = norm, bias, eps, width, depth, halves, columns
    if isinstance(weight, Int8Weight):
        _int8_product[(blocks,)](output, inputs, *weight, *common, 2 * step // RUN, RUN // 2, **options)
    else:
        _product[(blocks,)](output, inputs, weight, *common, step, **options)


@triton.jit
def _product(
    output: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    norm: tl.tensor,
    bias: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    HALVES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """Without a `norm`, it adds to its output."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inner = tl.arange(0, STEP)[None, :]
    source = weight_rows(WIDTH, COLUMNS, HALVES)
    weights = ()
    for start in tl.static_range(0, DEPTH, STEP):
        part = tl.load(weight + source[:, None] * DEPTH + start + inner, start + inner < DEPTH, 0, cache_modifier=".cg")
        weights += (part,)  # type: ignore[assignment]
    take_over(IS_CHAINED, "before" if norm is None else "after")
    if norm is None:
        before = tl.load(output + column, column < WIDTH)

    terms = tl.zeros([COLUMNS * HALVES, STEP], tl.float32)
    squares = tl.zeros([1, STEP], tl.float32)
    for start in tl.static_range(0, DEPTH, STEP):
        values = tl.load(inputs + start + inner, start + inner < DEPTH, 0).to(tl.float32)
        if norm is not None:
            squares += values * values
            values *= tl.load(norm + start + inner, start + inner < DEPTH, 0)
        terms += weights[start // STEP] * values
    total = tl.sum(terms, 1)
    if norm is None:
        total += before
    else:
        total *= tl.rsqrt(tl.sum(squares) / DEPTH + EPS)
    tl.store(output + column, _activate(total, bias, source, HALVES), column < WIDTH)


@triton.jit
def _int8_product(
    output: tl.tensor,
    inputs: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    norm: tl.tensor,
    bias: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    HALVES: tl.constexpr,
    COLUMNS: tl.constexpr,
    RUNS: tl.constexpr,
    WORDS: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """Do what `_product` does, for so many `RUNS` at one time. The tensors are [rows, runs, a run's `WORDS`]."""
    ALL_RUNS: tl.constexpr = (DEPTH + 2 * WORDS - 1) // (2 * WORDS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    place = tl.arange(0, WORDS)[None, None, :]
    source = weight_rows(WIDTH, COLUMNS, HALVES)
    row = source[:, None, None]
    weights = ()
    for start in tl.static_range(0, ALL_RUNS, RUNS):
        run = start + tl.arange(0, RUNS)[None, :, None]
        pairs = tl.load(words + (row * ALL_RUNS + run) * WORDS + place, run < ALL_RUNS, 0, cache_modifier=".cg")
        weights += (pairs, tl.load(scales + run * WIDTH * HALVES + row, run < ALL_RUNS, 0))  # type: ignore[assignment]
    take_over(IS_CHAINED, "before" if norm is None else "after")
    if norm is None:
        before = tl.load(output + column, column < WIDTH)

    terms = tl.zeros([COLUMNS * HALVES, RUNS, WORDS], tl.float32)
    squares = tl.zeros([1, RUNS, WORDS], tl.float32)
    for start in tl.static_range(0, ALL_RUNS, RUNS):
        sums = tl.zeros_like(terms)
        for byte in tl.static_range(2):
            inner = (2 * (start + tl.arange(0, RUNS)[None, :, None]) + byte) * WORDS + place
            values = tl.load(inputs + inner, inner < DEPTH, 0).to(tl.float32)
            if norm is not None:
                squares += values * values
                values *= tl.load(norm + inner, inner < DEPTH, 0)
            sums += widen(weights[start // RUNS * 2], byte, tl.float16) * values
        terms += sums * weights[start // RUNS * 2 + 1]
    total = tl.sum(tl.reshape(terms, [COLUMNS * HALVES, RUNS * WORDS]), 1)
    if norm is None:
        total += before
    else:
        total *= tl.rsqrt(tl.sum(squares) / DEPTH + EPS)
    tl.store(output + column, _activate(total, bias, source, HALVES), column < WIDTH)


@triton.jit
def _activate(total: tl.tensor, bias: tl.tensor, source: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + source)
    if HALVES == 2:
        total = apply_gate(tl.reshape(total, [total.shape[0] // 2, 2]))
    return total
