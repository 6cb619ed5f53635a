"""RMSNorm of the residual stream. In training, one backward kernel gives both gradients and adds the stream's own."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chained, take_over

_TOKENS = 16  # over which a block of threads sums the weight's gradient


def forked_norm(stream: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The normalized stream, and the stream as it goes on."""
    return _ForkedNorm.apply(stream.contiguous(), weight, eps)


def added_norm(stream: Tensor, parts: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Within a decode step: adds the `parts` [parts, tokens, size] to the stream in place, and normalizes that."""
    normalized, padded = torch.empty_like(stream), triton.next_power_of_2(len(weight))
    options = {"num_warps": min(max(padded // 256, 1), 16), **chained(stream.device)}
    _added[(len(stream),)](normalized, stream, parts, weight, eps, len(parts), len(weight), padded, **options)
    return normalized


class _ForkedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, weight: Tensor, eps: float) -> Any:
        normalized, padded = torch.empty_like(stream), triton.next_power_of_2(len(weight))
        ctx.sizes = {"EPS": eps, "SIZE": len(weight), "PADDED": padded, "num_warps": min(max(padded // 512, 1), 16)}
        _forward[(stream.numel() // len(weight),)](normalized, stream, weight, **ctx.sizes)
        ctx.save_for_backward(stream, weight)
        return normalized, stream

    @staticmethod
    def backward(ctx: Any, d_normalized: Tensor, d_onward: Tensor) -> Any:
        stream, weight = ctx.saved_tensors
        d_stream, count = torch.empty_like(stream), stream.numel() // len(weight)
        sums = stream.new_empty(triton.cdiv(count, _TOKENS), len(weight), dtype=torch.float32)
        given = d_normalized.contiguous(), d_onward.contiguous()
        _backward[(len(sums),)](d_stream, sums, *given, stream, weight, count, _TOKENS, **ctx.sizes)
        return d_stream, sums.sum(0).to(weight.dtype) if weight.requires_grad else None, None


@triton.jit
def _forward(
    normalized: tl.tensor,
    stream: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    place, is_held = tl.program_id(0).to(tl.int64) * SIZE + column, column < SIZE
    values, weights = tl.load(stream + place, is_held, 0).to(tl.float32), tl.load(weight + column, is_held, 0)
    tl.store(normalized + place, values * tl.rsqrt(tl.sum(values * values) / SIZE + EPS) * weights, is_held)


@triton.jit
def _added(
    normalized: tl.tensor,
    stream: tl.tensor,
    parts: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    place, is_held = tl.program_id(0) * SIZE + column, column < SIZE
    weights = tl.load(weight + column, is_held, 0)
    take_over(IS_CHAINED)
    values = tl.load(stream + place, is_held, 0).to(tl.float32)
    for part in tl.static_range(PARTS):
        values += tl.load(parts + part * tl.num_programs(0) * SIZE + place, is_held, 0)
    values = values.to(weights.dtype).to(tl.float32)
    tl.store(stream + place, values, is_held)
    tl.store(normalized + place, values * tl.rsqrt(tl.sum(values * values) / SIZE + EPS) * weights, is_held)


@triton.jit(do_not_specialize=["count"])
def _backward(
    d_stream: tl.tensor,
    sums: tl.tensor,
    d_normalized: tl.tensor,
    d_onward: tl.tensor,
    stream: tl.tensor,
    weight: tl.tensor,
    count: tl.int32,
    TOKENS: tl.constexpr,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    run, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    is_held, total = column < SIZE, tl.zeros([PADDED], tl.float32)
    weights = tl.load(weight + column, is_held, 0).to(tl.float32)
    for token in range(run * TOKENS, tl.minimum(run * TOKENS + TOKENS, count)):
        place = token * SIZE + column
        values, onward = tl.load(stream + place, is_held, 0).to(tl.float32), tl.load(d_onward + place, is_held, 0)
        slopes = tl.load(d_normalized + place, is_held, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values) / SIZE + EPS)
        values *= scale
        total += slopes * values
        slopes *= weights
        tl.store(d_stream + place, (slopes - values * (tl.sum(slopes * values) / SIZE)) * scale + onward, is_held)
    tl.store(sums + run * SIZE + column, total, is_held)
