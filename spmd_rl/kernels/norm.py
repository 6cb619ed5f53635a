"""RMSNorm of the residual stream. In training, one backward kernel gives both gradients and adds the stream's own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chaining_options, take_over
from spmd_rl.kernels.partial_sums import weight_gradient
from spmd_rl.kernels.plain import AutogradContext

_TOKENS = 16  # over which a block of threads sums the weight's gradient


def forked_norm(stream: Tensor, weight: Tensor, eps: float, offset: int = 0) -> tuple[Tensor, Tensor]:
    """Return the normalized stream, and the stream itself as it goes on. The `offset` is added to the weight."""
    return _ForkedNorm.apply(stream.contiguous(), weight, eps, offset)


def add_and_normalize(stream: Tensor, parts: Tensor, weight: Tensor, eps: float, offset: int = 0) -> Tensor:
    """In a decode step, add the `parts` [parts, tokens, size] to the stream in place, and return that normalized."""
    normalized = torch.empty_like(stream)
    padded = triton.next_power_of_2(len(weight))
    options = {"num_warps": min(max(padded // 256, 1), 16), **chaining_options(stream.device)}
    _add_and_normalize[(len(stream),)](
        normalized, stream, parts, weight, eps, offset, len(parts), len(weight), padded, **options
    )
    return normalized


class _ForkedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, stream: Tensor, weight: Tensor, eps: float, offset: int) -> tuple[Tensor, Tensor]:
        normalized = torch.empty_like(stream)
        padded = triton.next_power_of_2(len(weight))
        warps = min(max(padded // 512, 1), 16)
        ctx.sizes = {"EPS": eps, "OFFSET": offset, "SIZE": len(weight), "PADDED": padded, "num_warps": warps}
        _forward[(stream.numel() // len(weight),)](normalized, stream, weight, **ctx.sizes)
        ctx.save_for_backward(stream, weight)
        ctx.weight = weight  # a saved tensor may come back without its attributes
        return normalized, stream

    @staticmethod
    def backward(ctx: AutogradContext, d_normalized: Tensor, d_onward: Tensor) -> tuple[Tensor | None, ...]:
        stream, weight = ctx.saved_tensors
        d_stream = torch.empty_like(stream)
        count = stream.numel() // len(weight)
        sums = stream.new_empty(triton.cdiv(count, _TOKENS), len(weight), dtype=torch.float32)
        d_outputs = d_normalized.contiguous(), d_onward.contiguous()
        _backward[(len(sums),)](d_stream, sums, *d_outputs, stream, weight, count, _TOKENS, **ctx.sizes)
        return d_stream, weight_gradient(ctx.weight, sums), None, None


@triton.jit
def add_offset(weights: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """The sum is in fp32, since 16 bits would round most of a small weight away."""
    if OFFSET:
        weights = weights.to(tl.float32) + OFFSET
    return weights


@triton.jit
def _forward(
    normalized: tl.tensor,
    stream: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    place = tl.program_id(0).to(tl.int64) * SIZE + column
    is_valid = column < SIZE
    values = tl.load(stream + place, is_valid, 0).to(tl.float32)
    weights = add_offset(tl.load(weight + column, is_valid, 0), OFFSET)
    tl.store(normalized + place, values * tl.rsqrt(tl.sum(values * values) / SIZE + EPS) * weights, is_valid)


@triton.jit
def _add_and_normalize(
    normalized: tl.tensor,
    stream: tl.tensor,
    parts: tl.tensor,
    weight: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    place = tl.program_id(0) * SIZE + column
    is_valid = column < SIZE
    weights = add_offset(tl.load(weight + column, is_valid, 0), OFFSET)
    take_over(IS_CHAINED)
    values = tl.load(stream + place, is_valid, 0).to(tl.float32)
    for part in tl.static_range(PARTS):
        values += tl.load(parts + part * tl.num_programs(0) * SIZE + place, is_valid, 0)
    values = values.to(stream.dtype.element_ty).to(tl.float32)
    tl.store(stream + place, values, is_valid)
    tl.store(normalized + place, values * tl.rsqrt(tl.sum(values * values) / SIZE + EPS) * weights, is_valid)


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
    OFFSET: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, PADDED)
    is_valid = column < SIZE
    total = tl.zeros([PADDED], tl.float32)
    weights = add_offset(tl.load(weight + column, is_valid, 0).to(tl.float32), OFFSET)
    for token in range(run * TOKENS, tl.minimum(run * TOKENS + TOKENS, count)):
        place = token * SIZE + column
        values = tl.load(stream + place, is_valid, 0).to(tl.float32)
        onward = tl.load(d_onward + place, is_valid, 0)
        slopes = tl.load(d_normalized + place, is_valid, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values) / SIZE + EPS)
        values *= scale
        total += slopes * values
        slopes *= weights
        tl.store(d_stream + place, (slopes - values * (tl.sum(slopes * values) / SIZE)) * scale + onward, is_valid)
    tl.store(sums + run * SIZE + column, total, is_valid)
