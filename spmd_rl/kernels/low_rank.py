"""An adapter's share of a projection in a decode step.

One small kernel multiplies the inputs by A. The projection's own kernel runs beside it, and at its end multiplies
that inner product by B, into its fp32 sums.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import LINE, chaining_options, prefetch, take_over
from spmd_rl.kernels.plain import LowRank

# Of the inner product's kernel, in one block of threads
_ROWS = 16
_COLUMNS = 32
_STEP = 128  # of the depth, at one time
_STAGES = 6

_MOST_INNER_STEP = 64  # of its columns that a projection's kernel takes at one time


class Addition(NamedTuple):
    """The arguments with which a projection's kernel calls `add_second_product`."""

    inner: Tensor | None = None  # [tokens, runs x width], scaled
    second: Tensor | None = None
    columns: int = 0  # of both
    step: int = 0


def begin_addition(inputs: Tensor, low_rank: LowRank | None, parts: int) -> Addition:
    """Launch the product with A. The very next kernel must be the projection's, whose sums come in so many `parts`."""
    if low_rank is None:
        return Addition()
    first, second, scale = low_rank
    count, depth = inputs.shape
    width = len(first)
    columns = second.shape[1]
    inner = inputs.new_empty(count, columns)
    share = triton.cdiv(depth, low_rank.runs * _STEP) * _STEP
    sizes = width, depth, share, triton.next_power_of_2(share), _ROWS, _COLUMNS, _STEP, _STAGES
    _inner_product[triton.cdiv(count, _ROWS), triton.cdiv(width, _COLUMNS), low_rank.runs](
        inner, inputs, first, count, scale, columns, *sizes, **chaining_options(inputs.device)
    )
    step = min(max(triton.next_power_of_2(triton.cdiv(columns, parts)), 16), _MOST_INNER_STEP)
    return Addition(inner, second, columns, step)


@triton.jit(do_not_specialize=["count"])
def _inner_product(
    inner: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    count: tl.int32,
    scale: tl.float32,
    INNER: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    SHARE: tl.constexpr,
    PADDED_SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """A run has a `SHARE` of the depth.

    The next kernel starts only once the inputs are complete, so it may read them before its own `take_over`.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    run = tl.program_id(2)
    factors = first + tl.minimum(column, WIDTH - 1)[:, None] * DEPTH
    if IS_CHAINED:
        ahead = run * SHARE + tl.arange(0, PADDED_SHARE // LINE)[None, :] * LINE
        is_own = (ahead < tl.minimum(run * SHARE + SHARE, DEPTH)) & (tl.program_id(0) == 0)
        prefetch(factors + ahead, tl.broadcast_to(is_own, [COLUMNS, PADDED_SHARE // LINE]))
    take_over(IS_CHAINED, "after")
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for offset in tl.range(0, SHARE, STEP, num_stages=STAGES):
        place = run * SHARE + offset + tl.arange(0, STEP)[None, :]
        left = tl.load(inputs + row * DEPTH + place, (row < count) & (place < DEPTH), 0)
        total = tl.dot(left, tl.load(factors + place, place < DEPTH, 0).T, total)
    is_valid = (row < count) & (column < WIDTH)[None, :]
    tl.store(inner + row * INNER + run * WIDTH + column[None, :], total * scale, is_valid)


@triton.jit
def prefetch_second(second: tl.tensor, source: tl.tensor, INNER: tl.constexpr) -> None:
    """Start to load the rows `source` of B."""
    for start in tl.static_range(0, INNER, LINE):
        prefetch(second + source * INNER + start, source >= 0)


@triton.jit
def add_second_product(
    total: tl.tensor,
    inner: tl.tensor,
    second: tl.tensor,
    row: tl.tensor,
    source: tl.tensor,
    count: tl.int32,
    part: tl.int32,
    parts: tl.int32,
    INNER: tl.constexpr,
    STEP: tl.constexpr,
    SWAPS: tl.constexpr,
) -> tl.tensor:
    """Return `total` plus this part's share of the inner product's `row`s times the rows `source` of B.

    `total` is [tokens, columns], or the other way round if it `SWAPS`.
    """
    for start in tl.range(part * STEP, INNER, parts * STEP, num_stages=2):
        place = tl.multiple_of(start, STEP) + tl.arange(0, STEP)[None, :]
        left = tl.load(inner + row * INNER + place, (row < count) & (place < INNER), 0)
        right = tl.load(second + source[:, None] * INNER + place, place < INNER, 0)
        total = tl.dot(right, left.T, total) if SWAPS else tl.dot(left, right.T, total)
    return total
