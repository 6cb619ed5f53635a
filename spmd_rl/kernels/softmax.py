"""The head's passes over its fp32 logits, each of which reads them once.

A row keeps the logits from its `floor` on, and the `sampled` one. `scale` is one over the temperature.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

EXCLUDED = -1e30  # not -inf, which would make 0 * log(0) a NaN
FARTHEST = -60000.0  # below its peak, for a stored logit. fp16 holds that
_EXCLUDED = tl.constexpr(EXCLUDED)
_FARTHEST = tl.constexpr(FARTHEST)
_PART = 4096  # of a row, at one time


class StoredLogits(NamedTuple):
    """Scaled and filtered logits, as the backward pass needs them, in as few bytes as their gradient takes.

    A likely token lies near the peak, where fp16 is fine. So this costs about what rounding the gradient does.
    """

    distances: Tensor  # [tokens, ids] each logit less its part's peak
    peaks: Tensor  # [tokens, parts] each is at least its part's highest logit, and at most the row's
    span: int = _PART  # the ids in a part

    @classmethod
    def empty(cls, logits: Tensor, gradient_dtype: torch.dtype) -> "StoredLogits":
        dtype = torch.float16 if gradient_dtype.itemsize == 2 else gradient_dtype
        parts = triton.cdiv(logits.shape[1], _PART)
        return cls(torch.empty_like(logits, dtype=dtype), logits.new_empty(len(logits), parts))


class Projected(NamedTuple):
    """What is left of some tokens' logits. With z = scaled logits - peak, mass = sum(e^z) and moment = sum(z e^z)."""

    peak: Tensor
    mass: Tensor
    moment: Tensor
    at_ids: Tensor  # [tokens, k] the scaled logits that were asked for, or 0 for those of another rank
    logits: Tensor | StoredLogits | None  # for their gradient


def statistics(
    logits: Tensor, floor: Tensor, sampled: Tensor, scale: float, stored: StoredLogits | None = None
) -> tuple[Tensor, ...]:
    """Return each row's peak, mass and moment, as in `Projected`. The same pass fills `stored`."""
    count, size = logits.shape
    results = logits.new_empty(3, count)
    distances, peaks, _ = stored or (None, None, None)
    _statistics[(count,)](results, distances, peaks, logits, floor, sampled, scale, count, size, _PART, num_warps=8)
    return results.unbind()


def gradient(logits: Tensor | StoredLogits, dtype: torch.dtype, scale: float, *per_token: Tensor) -> Tensor:
    """Return the logits' gradient in `dtype`. It overwrites logits that take as many bytes.

    `per_token` are the arguments of `_gradient` from `floor` on.
    """
    peaks = None
    span = _PART
    if isinstance(logits, StoredLogits):
        logits, peaks, span = logits
    count, size = logits.shape
    result = logits.view(dtype) if logits.itemsize == dtype.itemsize else torch.empty_like(logits, dtype=dtype)
    _gradient[count, triton.cdiv(size, _PART)](result, logits, peaks, scale, *per_token, size, _PART, span)
    return result


def masses_from(logits: Tensor, cuts: Tensor, peak: Tensor, scale: float) -> Tensor:
    """For each of a row's `cuts` [tokens, 2^n], sum exp((logit - peak) * scale) over the logits from that cut on."""
    count, size = logits.shape
    masses = torch.empty_like(cuts)
    _masses_from[(count,)](masses, logits, cuts, peak, scale, cuts.shape[1], size, _PART // 4, num_warps=8)
    return masses


@triton.jit(do_not_specialize=["count"])
def _statistics(
    results: tl.tensor,
    distances: tl.tensor | None,
    peaks: tl.tensor | None,
    logits: tl.tensor,
    floor: tl.tensor,
    sampled: tl.tensor,
    scale: tl.float32,
    count: tl.int32,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    lowest = tl.load(floor + row)
    chosen = tl.load(sampled + row).to(tl.int32)
    peak = tl.full([], _EXCLUDED, tl.float32)
    mass = 0.0
    moment = 0.0
    for start in range(0, SIZE, PART):
        # A thread takes the same columns whether or not they are stored, so the sums have the same order and bits.
        column = tl.max_contiguous(start + tl.arange(0, PART), 4)
        scaled = _scaled(logits + row * SIZE, column, lowest, chosen, scale, SIZE)
        higher = tl.maximum(peak, tl.max(scaled))
        if distances is not None:
            tl.store(distances + row * SIZE + column, tl.maximum(scaled - higher, _FARTHEST), column < SIZE)
            tl.store(peaks + row * tl.cdiv(SIZE, PART) + start // PART, higher)
        weights = tl.exp(scaled - higher)
        fading = tl.exp(peak - higher)
        moment = (moment + mass * (peak - higher)) * fading + tl.sum(weights * (scaled - higher))
        peak = higher
        mass = mass * fading + tl.sum(weights)
    tl.store(results + row, peak)
    tl.store(results + count + row, mass)
    tl.store(results + 2 * count + row, moment)


@triton.jit
def _gradient(
    result: tl.tensor,
    logits: tl.tensor,
    peaks: tl.tensor | None,  # if given, `logits` are the distances from them
    scale: tl.float32,
    floor: tl.tensor,
    sampled: tl.tensor,
    normalizer: tl.tensor,
    entropy: tl.tensor,
    d_sampled: tl.tensor,
    d_all: tl.tensor,
    d_entropy: tl.tensor,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1) * (PART // SPAN) + tl.arange(0, PART // SPAN)[:, None]
    column = span * SPAN + tl.arange(0, SPAN)[None, :]
    chosen = tl.load(sampled + row).to(tl.int32)
    if peaks is None:
        scaled = _scaled(logits + row * SIZE, column, tl.load(floor + row), chosen, scale, SIZE)
    else:
        scaled = tl.load(logits + row * SIZE + column, column < SIZE, _FARTHEST).to(tl.float32)
        scaled = tl.maximum(scaled, _FARTHEST)  # the fused head stores an excluded logit as -inf
        scaled += tl.load(peaks + row * tl.cdiv(SIZE, SPAN) + span, span * SPAN < SIZE, 0.0)
    logprobs = scaled - tl.load(normalizer + row)
    pull = tl.load(d_all + row) + tl.load(d_entropy + row) * (logprobs + tl.load(entropy + row))
    slopes = tl.where(column == chosen, tl.load(d_sampled + row), 0.0) - tl.exp(logprobs) * pull
    tl.store(result + row * SIZE + column, slopes * scale, column < SIZE)


@triton.jit
def _masses_from(
    masses: tl.tensor,
    logits: tl.tensor,
    cuts: tl.tensor,
    peak: tl.tensor,
    scale: tl.float32,
    CUTS: tl.constexpr,
    SIZE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    places = row * CUTS + tl.arange(0, CUTS)
    lowest = tl.load(cuts + places)[:, None]
    highest = tl.load(peak + row)
    sums = tl.zeros([CUTS, PART], tl.float32)
    for start in range(0, SIZE, PART):
        column = start + tl.arange(0, PART)[None, :]
        values = tl.load(logits + row * SIZE + column, column < SIZE, _EXCLUDED)
        weights = tl.where(column < SIZE, tl.exp((values - highest) * scale), 0.0)
        sums += tl.where(values >= lowest, weights, 0.0)
    tl.store(masses + places, tl.sum(sums, 1))


@triton.jit
def _scaled(
    logits: tl.tensor, column: tl.tensor, lowest: tl.tensor, chosen: tl.tensor, scale: tl.float32, SIZE: tl.constexpr
) -> tl.tensor:
    values = tl.load(logits + column, column < SIZE, 0)
    return tl.where((values < lowest) & (column != chosen) | (column >= SIZE), _EXCLUDED, values * scale)
