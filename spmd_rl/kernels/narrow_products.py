"""A layer's projections for a few tokens, which only stream their weights. More go to `wide_products` or torch.

The two that end a block have too few columns to keep every processor loading. So their sums are cut into parts, which
the norm after them adds up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from spmd_rl.kernels import wide_products
from spmd_rl.kernels.chaining import LINE, announce, chaining_options, prefetch, take_over
from spmd_rl.kernels.gated_units import chained_swiglu
from spmd_rl.kernels.int8 import widen
from spmd_rl.kernels.int8_weights import RUN, Int8Weight
from spmd_rl.kernels.low_rank import add_second_product, begin_addition, prefetch_second
from spmd_rl.kernels.plain import LowRank, adapted_linear

MOST_TOKENS = 32
_PREFETCHED = tl.constexpr(4)  # lines of each row of a weight in 16 bits. More would hold up the kernel before


class Tiling(NamedTuple):
    columns: int  # of the result, in one block of threads
    step: int  # of the depth, at one time
    stages: int
    blocks: int = 128  # of threads, which a product in parts aims at


# Tuned on an H100, and within any card's shared memory.
_PLAIN = Tiling(columns=32, step=128, stages=6)
_GATED = Tiling(columns=32, step=128, stages=4)
_IN_PARTS = Tiling(columns=64, step=128, stages=5)
_INT8_PLAIN = Tiling(columns=32, step=RUN, stages=7)
_INT8_GATED = Tiling(columns=32, step=RUN, stages=4)
_INT8_IN_PARTS = Tiling(columns=64, step=RUN, stages=4, blocks=256)


def project(
    inputs: Tensor,
    weight: Tensor | Int8Weight,
    bias: Tensor | None = None,
    is_gated: bool = False,
    low_rank: LowRank | None = None,
) -> Tensor:
    """Return `inputs @ weight.T + bias`, or if `is_gated`, the SiLU of that product's first half times its second.

    A `low_rank` is added to the weight.
    """
    if isinstance(weight, Int8Weight):
        tiling = _INT8_GATED if is_gated else _INT8_PLAIN
        matrix, scales = weight
    elif len(inputs) <= MOST_TOKENS:
        tiling = _GATED if is_gated else _PLAIN
        matrix = weight
        scales = None
    else:
        return _project_many(inputs, weight, bias, is_gated, low_rank)
    output = inputs.new_empty(1, len(inputs), len(matrix) // 2 if is_gated else len(matrix))
    return _launch(tiling, output, inputs, matrix, scales, bias, low_rank)[0]


def project_in_parts(
    inputs: Tensor, weight: Tensor | Int8Weight, most_parts: int = 8, low_rank: LowRank | None = None
) -> Tensor:
    """Return [parts, tokens, width], whose sum is `inputs @ weight.T`. A `low_rank` is added to the weight."""
    if isinstance(weight, Int8Weight):
        tiling = _INT8_IN_PARTS
        matrix, scales = weight
    elif len(inputs) <= MOST_TOKENS:
        tiling = _IN_PARTS
        matrix = weight
        scales = None
    else:
        return _project_many_in_parts(inputs, weight, low_rank)
    width = len(matrix)
    depth = inputs.shape[1]
    parts = min(triton.cdiv(tiling.blocks * tiling.columns, width), triton.cdiv(depth, tiling.step), most_parts)
    output = inputs.new_empty(parts, len(inputs), width, dtype=torch.float32)
    return _launch(tiling, output, inputs, matrix, scales, None, low_rank)


def _project_many(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, is_gated: bool, low_rank: LowRank | None
) -> Tensor:
    tiling = wide_products.find_tiling("gated" if is_gated else "plain", inputs, weight)
    if tiling is not None and bias is None:
        return wide_products.multiply(inputs, weight, is_gated, tiling, low_rank)[0]
    product = _torchs_product(inputs, weight, bias, low_rank)
    return chained_swiglu(product) if is_gated else product


def _project_many_in_parts(inputs: Tensor, weight: Tensor, low_rank: LowRank | None) -> Tensor:
    tiling = wide_products.find_tiling("in parts", inputs, weight, is_adapted=low_rank is not None)
    if tiling is not None:
        return wide_products.multiply(inputs, weight, False, tiling, low_rank)
    return _torchs_product(inputs, weight, None, low_rank)[None]


def _torchs_product(inputs: Tensor, weight: Tensor, bias: Tensor | None, low_rank: LowRank | None) -> Tensor:
    if low_rank is None:
        return functional.linear(inputs, weight, bias)
    return adapted_linear(inputs, weight, bias, low_rank)


def _launch(
    tiling: Tiling,
    output: Tensor,
    inputs: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    low_rank: LowRank | None,
) -> Tensor:
    parts, count, width = output.shape
    depth = inputs.shape[1]
    halves = len(weight) // width  # 2 if the product is gated
    share = triton.cdiv(depth, parts * tiling.step) * tiling.step
    swaps = tiling.columns * halves >= 64  # the left factor of Hopper's own products has that many rows
    rows = max(triton.next_power_of_2(count), 8 if swaps else 16)
    sizes = width, depth, halves, share, rows, tiling.columns, tiling.step, tiling.stages, swaps
    addition = begin_addition(inputs, low_rank, parts)
    _product[triton.cdiv(width, tiling.columns), parts](
        output, inputs, weight, scales, bias, count, *addition, *sizes, **chaining_options(output.device)
    )
    return output


@triton.jit(do_not_specialize=["count"])
def _product(
    output: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    count: tl.int32,
    adapter_inner: tl.tensor,
    adapter_second: tl.tensor,
    INNER: tl.constexpr,
    INNER_STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    HALVES: tl.constexpr,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    SWAPS: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """A part has a `SHARE` of the depth. If it `SWAPS`, the weight is the left factor. A `STEP` has one scale."""
    row = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    part = tl.program_id(1)
    source = weight_rows(WIDTH, COLUMNS, HALVES)
    if IS_CHAINED and scales is None:
        ahead = part * SHARE + tl.arange(0, _PREFETCHED)[None, :] * LINE
        is_own = tl.broadcast_to(ahead < tl.minimum(part * SHARE + SHARE, DEPTH), [COLUMNS * HALVES, _PREFETCHED])
        prefetch(weight + source[:, None] * DEPTH + ahead, is_own)
    if adapter_inner is None:
        take_over(IS_CHAINED, "later" if HALVES == 2 else "after")
    elif IS_CHAINED:
        prefetch_second(adapter_second, source, INNER)
    total = tl.zeros([COLUMNS * HALVES, ROWS] if SWAPS else [ROWS, COLUMNS * HALVES], tl.float32)
    for offset in tl.range(0, SHARE, STEP, num_stages=STAGES):
        start = part * SHARE + offset
        if scales is None:
            inner = start + tl.arange(0, STEP)[None, :]
            left = tl.load(inputs + row * DEPTH + inner, (row < count) & (inner < DEPTH), 0)
            right = tl.load(weight + source[:, None] * DEPTH + inner, inner < DEPTH, 0)
            total = tl.dot(right, left.T, total) if SWAPS else tl.dot(left, right.T, total)
        else:
            place = tl.arange(0, STEP // 2)[None, :]
            row_words: tl.constexpr = (DEPTH + STEP - 1) // STEP * STEP // 2
            run = start // STEP
            words = tl.load(weight + source[:, None] * row_words + run * (STEP // 2) + place, start < DEPTH, 0)
            scale = tl.load(scales + run * WIDTH * HALVES + source, start < DEPTH, 0)
            sums = tl.zeros_like(total)
            for byte in tl.static_range(2):
                inner = start + byte * (STEP // 2) + place
                left = tl.load(inputs + row * DEPTH + inner, (row < count) & (inner < DEPTH), 0)
                right = widen(words, byte, left.dtype)
                sums = tl.dot(right, left.T, sums) if SWAPS else tl.dot(left, right.T, sums)
            total += sums * (scale[:, None] if SWAPS else scale[None, :])
    if adapter_inner is not None:
        take_over(IS_CHAINED, "after")
        parts = tl.num_programs(1)
        total = add_second_product(
            total, adapter_inner, adapter_second, row, source, count, part, parts, INNER, INNER_STEP, SWAPS
        )
    announce(IS_CHAINED)

    result = total.T if SWAPS else total
    if bias is not None:
        result += tl.load(bias + source)[None, :]
    if HALVES == 2:
        result = apply_gate(tl.reshape(result, [ROWS, COLUMNS, 2]))
    tl.store(output + (part * count + row) * WIDTH + column, result, (row < count) & (column < WIDTH))


@triton.jit
def weight_rows(WIDTH: tl.constexpr, COLUMNS: tl.constexpr, HALVES: tl.constexpr) -> tl.tensor:
    """Return the weight's rows for this block's columns. A gated unit's two rows come side by side."""
    place = tl.arange(0, COLUMNS * HALVES)
    return tl.minimum(tl.program_id(0) * COLUMNS + place // HALVES, WIDTH - 1) + place % HALVES * WIDTH


@triton.jit
def apply_gate(pairs: tl.tensor) -> tl.tensor:
    gate, up = tl.split(pairs)
    return gate * tl.sigmoid(gate) * up
