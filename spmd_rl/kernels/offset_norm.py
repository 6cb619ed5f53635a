"""RMSNorm whose weight has an offset, as in Gemma 3 and Qwen3.5, with no gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def offset_norm(
    values: Tensor, stream: Tensor | None, weight: Tensor, offset: int, eps: float
) -> tuple[Tensor, Tensor]:
    """Add the `values` [..., size] to the residual `stream`, if there is one. Return the sum's norm, and the sum."""
    values = values.contiguous()
    normalized = torch.empty_like(values)
    total = values
    if stream is not None:
        stream = stream.contiguous()
        total = torch.empty_like(values)
    size = len(weight)
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 256, 1), 16)
    _normalize[(values.numel() // size,)](
        normalized, total, values, stream, weight, offset, eps, size, padded, num_warps=warps
    )
    return normalized, total


@triton.jit
def _normalize(
    normalized: tl.tensor,
    total: tl.tensor,
    values: tl.tensor,
    stream: tl.tensor | None,
    weight: tl.tensor,
    OFFSET: tl.constexpr,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    is_valid = column < SIZE
    place = tl.program_id(0).to(tl.int64) * SIZE + column
    row = tl.load(values + place, is_valid, 0)
    if stream is not None:  # the sum is rounded before it is normalized, as in the trainer
        row = (row.to(tl.float32) + tl.load(stream + place, is_valid, 0).to(tl.float32)).to(row.dtype)
        tl.store(total + place, row, is_valid)
    exact = row.to(tl.float32)
    weights = tl.load(weight + column, is_valid, 0).to(tl.float32) + OFFSET
    tl.store(normalized + place, exact * tl.rsqrt(tl.sum(exact * exact) / SIZE + EPS) * weights, is_valid)
