"""A weight in int8, with a scale for each run of 128 values in a row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.int8 import BIAS, to_bytes

RUN = 128
_ROWS = 32  # in one block of threads


class Int8Weight(NamedTuple):
    words: Tensor  # [width, runs x 64] as int16. The low bytes are a run's first half, and the high bytes its second
    scales: Tensor  # [runs, width] in fp32


def empty_int8_like(weight: Tensor) -> Int8Weight:
    width, depth = weight.shape
    runs = triton.cdiv(depth, RUN)
    words = weight.new_zeros(width, runs * RUN // 2, dtype=torch.int16)
    return Int8Weight(words, weight.new_zeros(runs, width, dtype=torch.float32))


def round_weight(weight: Tensor, into: Int8Weight) -> None:
    _round[triton.cdiv(len(weight), _ROWS), len(into.scales)](*into, weight, *weight.shape, _ROWS, RUN // 2)


@triton.jit
def _round(
    words: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    run = tl.program_id(1)
    place = tl.arange(0, HALF)[None, :]
    column = run * 2 * HALF + place
    first = tl.load(weight + row * DEPTH + column, (row < WIDTH) & (column < DEPTH), 0).to(tl.float32)
    second = tl.load(weight + row * DEPTH + column + HALF, (row < WIDTH) & (column + HALF < DEPTH), 0).to(tl.float32)
    largest = tl.max(tl.maximum(tl.abs(first), tl.abs(second)), 1, keep_dims=True)
    scale = tl.maximum(largest, 1e-30) / (BIAS - 1)
    pairs = to_bytes(first / scale).to(tl.int32) | to_bytes(second / scale).to(tl.int32) << 8
    tl.store(words + (row * tl.num_programs(1) + run) * HALF + place, pairs, row < WIDTH)
    tl.store(scales + run * WIDTH + row, scale, row < WIDTH)
