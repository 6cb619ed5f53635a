"""The head's product, which takes the softmax's sums from each tile of logits while that is still in registers.

So the fp32 logits are never written, and never read again.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from spmd_rl.kernels.chaining import ROW_ALIGNMENT, count_processors, has_tiled_copies
from spmd_rl.kernels.constants import LOG2_E
from spmd_rl.kernels.softmax import EXCLUDED, Projected, StoredLogits

_EXCLUDED = tl.constexpr(EXCLUDED)
_BAND = tl.constexpr(16)  # rows of tiles


class Tiling(NamedTuple):
    tokens: int = 128
    ids: int = 256
    depth: int = 64
    warps: int = 8
    stages: int = 4


_TILING = Tiling()


def is_usable(hidden: Tensor, weight: Tensor) -> bool:
    """Tell whether `project` takes these. Its tiles need Hopper's shared memory."""
    return has_tiled_copies(hidden, weight) and 2 * len(weight) % ROW_ALIGNMENT == 0  # a row of stored logits


def project(hidden: Tensor, weight: Tensor, real_rows: int, sampled: Tensor, scale: float, stores: bool) -> Projected:
    """Summarize `hidden @ weight.T * scale`, of which only the first `real_rows` columns count.

    `sampled` has a column for each token, which may lie outside. If it `stores`, the result has the logits too.
    """
    tiling = _TILING
    count, width = hidden.shape
    rows = len(weight)
    parts = triton.cdiv(rows, tiling.ids)
    peaks, masses, moments = (hidden.new_empty(count, parts, dtype=torch.float32) for _ in range(3))
    at_sampled = peaks.new_zeros(count, 1)
    stored = None
    distances = None
    if stores:
        stored = StoredLogits(hidden.new_empty(count, rows, dtype=torch.float16), peaks, tiling.ids)
        distances = TensorDescriptor.from_tensor(stored.distances, [tiling.tokens, tiling.ids // 2])

    tiles = triton.cdiv(count, tiling.tokens) * parts
    _project[(min(tiles, count_processors(hidden.device)),)](
        TensorDescriptor.from_tensor(hidden, [tiling.tokens, tiling.depth]),
        TensorDescriptor.from_tensor(weight, [tiling.ids, tiling.depth]),
        distances,
        peaks,
        masses,
        moments,
        at_sampled,
        sampled,
        scale,
        count,
        real_rows,
        parts,
        width,
        tiling.tokens,
        tiling.ids,
        tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )

    peak = peaks.amax(1)
    shifts = peaks - peak[:, None]
    fading = shifts.exp()
    moment = moments.addcmul_(masses, shifts).mul_(fading).sum(1)
    return Projected(peak, masses.mul_(fading).sum(1), moment, at_sampled, stored)


@triton.jit
def _place_in_bands(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return a tile's row and column. They go down a band's columns, so that their factors stay in the cache."""
    tile = tl.cast(tile, tl.int32)
    band_start = tile // (_BAND * columns) * _BAND
    within = tile - band_start * columns
    height = tl.minimum(rows - band_start, _BAND)
    return band_start + within % height, within // height


@triton.jit(do_not_specialize=["count", "real_rows"])
def _project(
    hidden: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    distances: tl.tensor_descriptor | None,
    peaks: tl.tensor,
    masses: tl.tensor,
    moments: tl.tensor,
    at_sampled: tl.tensor,
    sampled: tl.tensor,
    scale: tl.float32,
    count: tl.int32,
    real_rows: tl.int32,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    IDS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each block of threads takes many tiles in turn, so that it loads for the next one while it finishes this one."""
    token_tiles = tl.cdiv(count, TOKENS)
    for tile in tl.range(tl.program_id(0), token_tiles * PARTS, tl.num_programs(0), flatten=True):
        token_tile, part = _place_in_bands(tile, token_tiles, PARTS)
        top = token_tile * TOKENS
        left = part * IDS
        logits = tl.zeros([TOKENS, IDS], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            logits = tl.dot(hidden.load([top, start]), weight.load([left, start]).T, logits)

        token = top + tl.arange(0, TOKENS)
        is_token = token < count
        column = tl.arange(0, IDS)[None, :]
        chosen = tl.load(sampled + token, is_token, -1).to(tl.int32) - left
        # Not in a branch for the last tiles: Triton would then wait for the product only within that branch.
        logits = tl.where(column < real_rows - left, logits, _EXCLUDED)
        is_here = is_token & (chosen >= 0) & (chosen < tl.minimum(real_rows - left, IDS))
        tl.store(at_sampled + token, tl.sum(tl.where(column == chosen[:, None], logits, 0.0), 1) * scale, is_here)

        peak = tl.max(logits, 1)
        shifted = logits - peak[:, None]
        if distances is not None:  # in two halves, which leaves shared memory for the loads
            halves = (shifted * scale).to(tl.float16).reshape(TOKENS, 2, IDS // 2).permute(0, 2, 1)
            first, second = halves.split()
            distances.store([top, left], first)
        weights = tl.exp2(shifted * (scale * LOG2_E))
        place = token * PARTS + part
        tl.store(peaks + place, peak * scale, is_token)
        tl.store(masses + place, tl.sum(weights, 1), is_token)
        tl.store(moments + place, tl.sum(weights * shifted, 1) * scale, is_token)
        if distances is not None:
            distances.store([top, left + IDS // 2], second)
