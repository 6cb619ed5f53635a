"""A layer's projections for a few tokens, with its norms, its activation and its residual sums done on the way.

A norm is split in two. The product that adds to the residual stream applies the next norm's weight and sums the
squares; the product after it divides its own result by their root.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import announce, chained, is_hopper, take_over

MOST_TOKENS = 32


class Weighted(NamedTuple):
    """The stream times a norm's weight, not yet divided."""

    values: Tensor  # [tokens, hidden]
    squares: Tensor | None  # [tokens, parts] of the stream's; None if `values` is divided already


@dataclass(frozen=True)
class Tiling:
    columns: int  # of the result, in one block of threads
    step: int
    warps: int
    stages: int


_USUAL = Tiling(16, 256, 4, 4)
_ON_HOPPER = {  # for up to 16 tokens, and for more
    "plain": (Tiling(32, 128, 4, 6),) * 2,
    "gated": (Tiling(16, 128, 2, 4), Tiling(16, 128, 4, 3)),
    "added": (Tiling(16, 512, 2, 4), _USUAL),
}


def projected(
    inputs: Weighted, eps: float, weight: Tensor, bias: Tensor | None = None, is_gated: bool = False
) -> Tensor:
    """The product of the normalized stream. If `is_gated`, the SiLU of its first half times its second."""
    output = weight.new_empty(len(inputs.values), len(weight) // (1 + is_gated))
    _launch("gated" if is_gated else "plain", output, inputs.values, weight, eps, inputs.squares, bias, None, None)
    return output


def added(inputs: Tensor, weight: Tensor, stream: Tensor, norm: Tensor) -> Weighted:
    """Adds the product to `stream`, in place."""
    squares = stream.new_empty(
        len(stream), triton.cdiv(len(weight), _tiling(stream, "added").columns), dtype=torch.float32
    )
    _launch("added", output := torch.empty_like(stream), inputs, weight, 0.0, squares, None, stream, norm)
    return Weighted(output, squares)


def _tiling(output: Tensor, kind: str) -> Tiling:
    return _ON_HOPPER[kind][len(output) > 16] if is_hopper(output.device) else _USUAL


def _launch(
    kind: str,
    output: Tensor,
    inputs: Tensor,
    weight: Tensor,
    eps: float,
    squares: Tensor | None,
    *more: Tensor | None,
) -> None:
    (count, columns), parts = output.shape, 1 if squares is None else squares.shape[1]
    sizes = parts, triton.next_power_of_2(parts), columns, weight.shape[1], kind == "gated"
    tiling = _tiling(output, kind)
    tile = max(triton.next_power_of_2(count), 16), tiling.columns, tiling.step
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, **chained(output.device)}
    blocks = triton.cdiv(columns, tiling.columns)
    _product[(blocks,)](output, inputs, weight, squares, *more, count, eps, *sizes, *tile, **options)


@triton.jit(do_not_specialize=["count"])
def _product(
    output: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    squares: tl.tensor,
    bias: tl.tensor,
    stream: tl.tensor,
    norm: tl.tensor,
    count: tl.int32,
    EPS: tl.constexpr,
    PARTS: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    row, column = tl.arange(0, ROWS)[:, None], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_held, place = (row < count) & (column < WIDTH), row * WIDTH + column
    source = column
    if IS_GATED:  # a unit's two rows of the weight, side by side
        both = tl.arange(0, 2 * COLUMNS)[None, :]
        source = tl.program_id(0) * COLUMNS + both // 2
        source = tl.minimum(source, WIDTH - 1) + both % 2 * WIDTH
    else:
        source = tl.minimum(column, WIDTH - 1)
    take_over(IS_CHAINED, ANNOUNCES=False)
    if stream is not None:
        before, weights = tl.load(stream + place, is_held, 0), tl.load(norm + column, column < WIDTH, 0)
    elif squares is not None:
        part = tl.arange(0, PADDED_PARTS)[None, :]
        sums = tl.load(squares + row * PARTS + part, (row < count) & (part < PARTS), 0)

    total = tl.zeros([ROWS, COLUMNS * (1 + IS_GATED)], tl.float32)
    for at in range(0, DEPTH, STEP):
        inner = at + tl.arange(0, STEP)
        left = tl.load(inputs + row * DEPTH + inner[None, :], (row < count) & (inner[None, :] < DEPTH), 0)
        right = tl.load(weight + source * DEPTH + inner[:, None], inner[:, None] < DEPTH, 0)
        total = tl.dot(left, right, total)
    announce(IS_CHAINED)  # any sooner, and the next kernel's waiting threads would be in the way

    if stream is not None:
        after = (total + before).to(before.dtype)
        tl.store(stream + place, after, is_held)
        total = tl.where(is_held, after.to(tl.float32), 0.0)
        tl.store(squares + row * PARTS + tl.program_id(0), tl.sum(total * total, 1, keep_dims=True), row < count)
        total *= weights
    elif squares is not None:
        total *= tl.rsqrt(tl.sum(sums, 1, keep_dims=True) / DEPTH + EPS)
    if bias is not None:
        total += tl.load(bias + source)
    if IS_GATED:
        gate, up = tl.split(tl.reshape(total, [ROWS, COLUMNS, 2]))
        tl.store(output + place, gate * tl.sigmoid(gate) * up, is_held)
    else:
        tl.store(output + place, total, is_held)
