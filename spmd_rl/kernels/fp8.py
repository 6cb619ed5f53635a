"""A projection's three matrix products in FP8 (E4M3). A CPU rounds alike, and multiplies in fp32.

Each row has its own scale, so a token with huge activations costs the others nothing. Every scale is a power of two.
So a value is rounded only once, however it is scaled later, and alike however the tokens or the weights are split.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.tools.tensor_descriptor import TensorDescriptor

FP8 = torch.float8_e4m3fn

_LARGEST = tl.constexpr(448.0)
_LEAST_SCALE = tl.constexpr(2.0**-50)  # of a row of zeros
_EXPONENT = tl.constexpr(0x7F800000)  # the bits of an fp32 number
_FRACTION = tl.constexpr(0x007FFFFF)
_WIDEST_PART = 2**15  # of a row, that a block of threads holds
_TILE = 128  # the side of what a block of threads transposes
_BAND = tl.constexpr(8)  # rows of a product's tiles that are computed together, so that their factors stay in the cache


class Rows(NamedTuple):
    """The matrix `values * scales[:, None]`."""

    values: Tensor  # FP8
    scales: Tensor  # fp32


def round_rows(matrix: Tensor) -> Rows:
    """Round a matrix to FP8, in one pass over it."""
    if matrix.is_cuda:
        return launch_round_rows(matrix.contiguous())
    needed = (matrix.abs().amax(1).float() * (1 / _LARGEST.value)).clamp(min=_LEAST_SCALE.value)
    scales = _power_of_two_from(needed)
    return Rows((matrix / scales[:, None]).to(FP8), scales)


def round_columns(weight: Tensor, row_scales: Tensor) -> Rows:
    """Round a weight's transpose, given its rows' scales. Those differ little, so their largest serves all."""
    rows, columns = weight.shape
    scales = row_scales.max().repeat(max(rows, columns))
    return Rows(_transposed(weight, scales[:rows], rows), scales[:columns])


def product(left: Rows, right: Rows, dtype: torch.dtype) -> Tensor:
    """Return `left @ right.T`."""
    left_scales = left.scales[:, None]
    right_scales = right.scales[None]
    if not left.values.is_cuda:
        return (left.values.float() @ right.values.float().T * left_scales * right_scales).to(dtype)
    by_row = functional.ScalingType.RowWise
    return functional.scaled_mm(
        left.values, right.values.T, left_scales, by_row, right_scales, by_row, output_dtype=dtype, use_fast_accum=True
    )


def add_outer_products(total: Tensor, left: Rows, right: Rows) -> None:
    """Compute `total += left.T @ right` for an fp32 `total`: a weight's gradient, which is a sum over the tokens.

    The card cannot scale the terms of a sum. So each token's two rows are divided, each by about the square root of
    how far their product's scale lies below the largest. That keeps a range of 2^30 between the tokens.
    """
    padded = triton.cdiv(len(left.values), _TILE) * _TILE
    largest, left_divisors, right_divisors = _balance(left.scales, right.scales)
    first = _transposed(left.values, left_divisors, padded)
    second = _transposed(right.values, right_divisors, padded)
    if total.is_cuda:
        launch_add_product(total, first, second, largest)
    else:
        total += first.float() @ second.float().T * largest


def _power_of_two_from(values: Tensor) -> Tensor:
    return ((values.view(torch.int32) + _FRACTION.value) & _EXPONENT.value).view(torch.float32)


def _balance(left_scales: Tensor, right_scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the largest product of two scales, and two powers of two whose product is how far below it each lies."""
    if left_scales.is_cuda:
        return launch_balance(left_scales, right_scales)
    scales = left_scales * right_scales
    largest = scales.max()
    gaps = (largest / scales).clamp(max=1 / _LEAST_SCALE.value)
    left_divisors = _power_of_two_from(gaps.sqrt())
    return largest, left_divisors, gaps / left_divisors


def _transposed(matrix: Tensor, divisors: Tensor, width: int) -> Tensor:
    """Return the FP8 transpose of `matrix / divisors[:, None]`, with zeros up to that `width`."""
    if matrix.is_cuda:
        return launch_transpose(matrix, divisors, width)
    return functional.pad((matrix.float() / divisors[:, None]).T, (0, width - len(matrix))).to(FP8)


def launch_round_rows(matrix: Tensor) -> Rows:
    count, width = matrix.shape
    rows = Rows(torch.empty_like(matrix, dtype=FP8), matrix.new_empty(count, dtype=torch.float32))
    part = min(triton.next_power_of_2(width), _WIDEST_PART)
    _round_rows[(count,)](*rows, matrix, width, part, num_warps=min(max(part // 1024, 1), 16))
    return rows


def launch_balance(left_scales: Tensor, right_scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    results = left_scales.new_empty(()), torch.empty_like(left_scales), torch.empty_like(left_scales)
    _balance_scales[(1,)](*results, left_scales, right_scales, len(left_scales), PART=8192, num_warps=16)
    return results


def launch_transpose(matrix: Tensor, divisors: Tensor, width: int) -> Tensor:
    rows, columns = matrix.shape
    result = matrix.new_empty(columns, width, dtype=FP8)
    tiles = triton.cdiv(columns, _TILE), triton.cdiv(width, _TILE)
    _transpose[tiles](result, matrix, divisors, rows, columns, width, _TILE, num_warps=4)
    return result


def launch_add_product(total: Tensor, first: Tensor, second: Tensor, scale: Tensor) -> None:
    """Compute `total += first @ second.T * scale`. torch's FP8 product cannot add, which would cost a further pass."""
    rows, columns = total.shape
    factors = (
        TensorDescriptor.from_tensor(first, [_TILE, _TILE]),
        TensorDescriptor.from_tensor(second, [2 * _TILE, _TILE]),
    )
    tiles = triton.cdiv(rows, _TILE) * triton.cdiv(columns, 2 * _TILE)
    _add_product[(tiles,)](total, *factors, scale, rows, columns, first.shape[1], _TILE, num_warps=8, num_stages=4)


@triton.jit
def _round_rows(
    values: tl.tensor, scales: tl.tensor, matrix: tl.tensor, WIDTH: tl.constexpr, PART: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PART)
    first = tl.load(matrix + row * WIDTH + column, column < WIDTH, 0.0)
    largest = tl.max(tl.abs(first.to(tl.float32)))
    for start in tl.static_range(PART, WIDTH, PART):  # only the rest of a very wide row is read twice
        further = tl.load(matrix + row * WIDTH + start + column, start + column < WIDTH, 0.0)
        largest = tl.maximum(largest, tl.max(tl.abs(further.to(tl.float32))))
    scale = scale_for(largest)
    tl.store(scales + row, scale)
    tl.store(values + row * WIDTH + column, divided(first, scale), column < WIDTH)
    for start in tl.static_range(PART, WIDTH, PART):
        further = tl.load(matrix + row * WIDTH + start + column, start + column < WIDTH, 0.0)
        tl.store(values + row * WIDTH + start + column, divided(further, scale), start + column < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _balance_scales(
    largest: tl.tensor,
    left_divisors: tl.tensor,
    right_divisors: tl.tensor,
    left_scales: tl.tensor,
    right_scales: tl.tensor,
    count: tl.int32,
    PART: tl.constexpr,
) -> None:
    highest = 0.0
    for start in range(0, count, PART):
        token = start + tl.arange(0, PART)
        scales = tl.load(left_scales + token, token < count, 0.0) * tl.load(right_scales + token, token < count, 0.0)
        highest = tl.maximum(highest, tl.max(scales))
    tl.store(largest, highest)
    for start in range(0, count, PART):
        token = start + tl.arange(0, PART)
        scales = tl.load(left_scales + token, token < count, 1.0) * tl.load(right_scales + token, token < count, 1.0)
        gaps = tl.minimum(highest * _inverse(scales), 1 / _LEAST_SCALE)
        divisors = _power_of_two(tl.sqrt(gaps) * 0.9)  # the card's root of a power of four may be a little too large
        tl.store(left_divisors + token, divisors, token < count)
        tl.store(right_divisors + token, gaps * _inverse(divisors), token < count)


@triton.jit(do_not_specialize=["rows"])
def _transpose(
    result: tl.tensor,
    matrix: tl.tensor,
    divisors: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    width: tl.int32,
    TILE: tl.constexpr,
) -> None:
    column = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row = tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_valid = (row < rows)[:, None] & (column < columns)[None, :]
    values = tl.load(matrix + row.to(tl.int64)[:, None] * columns + column[None, :], is_valid, 0.0)
    values = divided(values, tl.load(divisors + row, row < rows, 1.0)[:, None])
    is_valid = (column < columns)[:, None] & (row < width)[None, :]
    tl.store(result + column.to(tl.int64)[:, None] * width + row[None, :], values.T, is_valid)


@triton.jit
def _add_product(
    total: tl.tensor,
    first: tl.tensor_descriptor,
    second: tl.tensor_descriptor,
    scale: tl.tensor,
    rows: tl.int32,
    columns: tl.int32,
    depth: tl.int32,
    TILE: tl.constexpr,
) -> None:
    tiles_in_a_band = _BAND * tl.cdiv(columns, 2 * TILE)
    band_start = tl.program_id(0) // tiles_in_a_band * _BAND
    within = tl.program_id(0) % tiles_in_a_band
    height = tl.minimum(tl.cdiv(rows, TILE) - band_start, _BAND)
    top = (band_start + within % height) * TILE
    left = within // height * 2 * TILE
    sums = tl.zeros([TILE, 2 * TILE], tl.float32)
    for start in range(0, depth, TILE):
        sums = tl.dot(first.load([top, start]), second.load([left, start]).T, sums)
    row = top + tl.arange(0, TILE)
    column = left + tl.arange(0, 2 * TILE)
    places = total + row.to(tl.int64)[:, None] * columns + column[None, :]
    is_valid = (row < rows)[:, None] & (column < columns)[None, :]
    # Each value is added to once, so the result is always the same. An atomic sum spares reading it here.
    tl.atomic_add(places, sums * tl.load(scale), is_valid, sem="relaxed")


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    return _power_of_two(tl.maximum(largest * (1 / _LARGEST), _LEAST_SCALE))


@triton.jit
def divided(values: tl.tensor, powers_of_two: tl.tensor) -> tl.tensor:
    return (values.to(tl.float32) * _inverse(powers_of_two)).to(tl.float8e4nv)


@triton.jit
def _inverse(powers_of_two: tl.tensor) -> tl.tensor:
    """Negate the exponent. That is exact, which the card's division need not be."""
    return (0x7F000000 - powers_of_two.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _power_of_two(values: tl.tensor) -> tl.tensor:
    """Return the least power of two from each value on."""
    return ((values.to(tl.int32, bitcast=True) + _FRACTION) & _EXPONENT).to(tl.float32, bitcast=True)
