"""A layer's projections for a few tokens, which only stream their weights. More tokens go to torch's products.

The two that end a block have too few columns to keep every processor loading. So their sums are cut into parts, which
the norm after them adds up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels.chaining import announce, chained, take_over
from spmd_rl.kernels.swiglu import chained_swiglu

MOST_TOKENS = 32
_ENOUGH_BLOCKS, _MOST_PARTS = 128, 8


class Tiling(NamedTuple):
    columns: int  # of the result, in one block of threads
    step: int
    stages: int


# Tuned on an H100, and within any card's shared memory.
_PLAIN, _GATED, _IN_PARTS = Tiling(32, 128, 6), Tiling(32, 128, 4), Tiling(64, 128, 5)


def projected(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, is_gated: bool = False) -> Tensor:
    """If `is_gated`, the SiLU of the product's first half times its second."""
    if len(inputs) > MOST_TOKENS:
        product = functional.linear(inputs, weight, bias)
        return chained_swiglu(product) if is_gated else product
    output = weight.new_empty(1, len(inputs), len(weight) // (1 + is_gated))
    return _launch(_GATED if is_gated else _PLAIN, output, inputs, weight, bias)[0]


def projected_in_parts(inputs: Tensor, weight: Tensor) -> Tensor:
    """[parts, tokens, width], whose sum is the product."""
    if len(inputs) > MOST_TOKENS:
        return functional.linear(inputs, weight)[None]
    tiling, (width, depth) = _IN_PARTS, weight.shape
    parts = min(triton.cdiv(_ENOUGH_BLOCKS * tiling.columns, width), triton.cdiv(depth, tiling.step), _MOST_PARTS)
    return _launch(tiling, inputs.new_empty(parts, len(inputs), width, dtype=torch.float32), inputs, weight, None)


def _launch(tiling: Tiling, output: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (parts, count, width), depth = output.shape, weight.shape[1]
    halves, share = len(weight) // width, triton.cdiv(depth, parts * tiling.step) * tiling.step
    swaps = tiling.columns * halves >= 64  # the left factor of Hopper's own products has that many rows
    tile = max(triton.next_power_of_2(count), 8 if swaps else 16), tiling.columns, tiling.step, swaps
    blocks, options = triton.cdiv(width, tiling.columns), {"num_stages": tiling.stages, **chained(output.device)}
    _product[blocks, parts](output, inputs, weight, bias, count, width, depth, halves, share, *tile, **options)
    return output


@triton.jit(do_not_specialize=["count"])
def _product(
    output: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.int32,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    HALVES: tl.constexpr,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SWAPS: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """A part has a `SHARE` of the depth. If it `SWAPS`, the weight is the left factor."""
    row, column = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    part, source = tl.program_id(1), weight_rows(WIDTH, COLUMNS, HALVES)
    take_over(IS_CHAINED, "later" if HALVES == 2 else "after")
    total = tl.zeros([COLUMNS * HALVES, ROWS] if SWAPS else [ROWS, COLUMNS * HALVES], tl.float32)
    for at in range(0, SHARE, STEP):
        inner = part * SHARE + at + tl.arange(0, STEP)[None, :]
        left = tl.load(inputs + row * DEPTH + inner, (row < count) & (inner < DEPTH), 0)
        right = tl.load(weight + source[:, None] * DEPTH + inner, inner < DEPTH, 0)
        total = tl.dot(right, left.T, total) if SWAPS else tl.dot(left, right.T, total)
    announce(IS_CHAINED)

    result = total.T if SWAPS else total
    if bias is not None:
        result += tl.load(bias + source)[None, :]
    if HALVES == 2:
        result = gated(tl.reshape(result, [ROWS, COLUMNS, 2]))
    tl.store(output + (part * count + row) * WIDTH + column, result, (row < count) & (column < WIDTH))


@triton.jit
def weight_rows(WIDTH: tl.constexpr, COLUMNS: tl.constexpr, HALVES: tl.constexpr) -> tl.tensor:
    """Those for this block's columns. A gated unit's two lie side by side."""
    place = tl.arange(0, COLUMNS * HALVES)
    return tl.minimum(tl.program_id(0) * COLUMNS + place // HALVES, WIDTH - 1) + place % HALVES * WIDTH


@triton.jit
def gated(pairs: tl.tensor) -> tl.tensor:
    gate, up = tl.split(pairs)
    return gate * tl.sigmoid(gate) * up
