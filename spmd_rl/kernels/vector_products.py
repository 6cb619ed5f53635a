"""A layer's projections for one token, with its norms, its activation and its residual sums done on the way.

Such a product only streams its weight. A block of threads takes a few whole rows of that, and loads them while the
kernel before it ends, so the memory has work across the boundary.
"""

import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chained, take_over
from spmd_rl.kernels.narrow_products import gated, weight_rows

_HELD, _AT_ONCE = 2048, 256  # values of the weight that a warp holds, and of a row that it takes at one time


def projected(
    stream: Tensor, norm: Tensor, eps: float, weight: Tensor, bias: Tensor | None = None, is_gated: bool = False
) -> Tensor:
    """The product of the normalized stream. If `is_gated`, the SiLU of its first half times its second."""
    output = weight.new_empty(1, len(weight) // (1 + is_gated))
    _launch(output, stream, weight, norm, bias, eps, warps=4)
    return output


def add_projected(stream: Tensor, inputs: Tensor, weight: Tensor) -> None:
    _launch(stream, inputs, weight, None, None, 0.0, warps=8)


def _launch(output: Tensor, inputs: Tensor, weight: Tensor, *more: Tensor | float | None, warps: int) -> None:
    width, depth = output.shape[1], weight.shape[1]
    halves, step = len(weight) // width, min(_AT_ONCE * warps, triton.next_power_of_2(depth))
    columns = triton.next_power_of_2(max(_HELD * warps // (depth * halves), 1) + 1) // 2
    options = {"num_warps": max(step // _AT_ONCE, 1), **chained(output.device)}
    blocks = triton.cdiv(width, columns)
    _product[(blocks,)](output, inputs, weight, *more, width, depth, halves, columns, step, **options)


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
    column, inner = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, STEP)[None, :]
    source, weights = weight_rows(WIDTH, COLUMNS, HALVES), ()
    for at in tl.static_range(0, DEPTH, STEP):
        part = tl.load(weight + source[:, None] * DEPTH + at + inner, at + inner < DEPTH, 0, cache_modifier=".cg")
        weights += (part,)  # type: ignore[assignment]
    take_over(IS_CHAINED, "before" if norm is None else "after")
    if norm is None:
        before = tl.load(output + column, column < WIDTH)

    terms, squares = tl.zeros([COLUMNS * HALVES, STEP], tl.float32), tl.zeros([1, STEP], tl.float32)
    for at in tl.static_range(0, DEPTH, STEP):
        values = tl.load(inputs + at + inner, at + inner < DEPTH, 0).to(tl.float32)
        if norm is not None:
            squares += values * values
            values *= tl.load(norm + at + inner, at + inner < DEPTH, 0)
        terms += weights[at // STEP] * values
    total = tl.sum(terms, 1)
    total = total + before if norm is None else total * tl.rsqrt(tl.sum(squares) / DEPTH + EPS)
    if bias is not None:
        total += tl.load(bias + source)
    if HALVES == 2:
        total = gated(tl.reshape(total, [COLUMNS, 2]))
    tl.store(output + column, total, column < WIDTH)
