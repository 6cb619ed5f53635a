"""Copies each token to a row for each of its experts, and sums those rows again. Each is the other's backward pass.

The sums are taken in fp32 and in a fixed order. `owners` has the token of each row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.plain import AutogradContext

_COLUMNS = 1024  # in one block of threads


def spread(tokens: Tensor, owners: Tensor) -> Tensor:
    """Return `tokens[owners]`."""
    return _Spread.apply(tokens, owners)


def collect(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    """Return the sum of the rows of each of `count` tokens."""
    return _Collect.apply(rows, owners, count)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, tokens: Tensor, owners: Tensor) -> Tensor:
        ctx.save_for_backward(owners)
        ctx.count = len(tokens)
        return tokens.index_select(0, owners)

    @staticmethod
    def backward(ctx: AutogradContext, d_rows: Tensor) -> tuple[Tensor, None]:
        (owners,) = ctx.saved_tensors
        return _sum_by_owner(d_rows, owners, ctx.count), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, rows: Tensor, owners: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(owners)
        return _sum_by_owner(rows, owners, count)

    @staticmethod
    def backward(ctx: AutogradContext, d_sums: Tensor) -> tuple[Tensor, None, None]:
        (owners,) = ctx.saved_tensors
        return d_sums.index_select(0, owners), None, None


def _sum_by_owner(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    if rows.is_cuda:
        return launch_sums(rows.contiguous(), owners, count)
    return rows.new_zeros(count, rows.shape[1], dtype=torch.float32).index_add_(0, owners, rows.float()).to(rows.dtype)


def launch_sums(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    ordered, order = owners.int().sort(stable=True)
    bounds = torch.searchsorted(ordered, torch.arange(count + 1, dtype=torch.int32, device=rows.device))
    width = rows.shape[1]
    sums = rows.new_empty(count, width)
    _sum_rows[count, triton.cdiv(width, _COLUMNS)](sums, rows, order, bounds, width, _COLUMNS)
    return sums


@triton.jit
def _sum_rows(
    sums: tl.tensor, rows: tl.tensor, order: tl.tensor, bounds: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for place in range(tl.load(bounds + token), tl.load(bounds + token + 1)):
        total += tl.load(rows + tl.load(order + place) * WIDTH + column, column < WIDTH, 0.0)
    tl.store(sums + token * WIDTH + column, total, column < WIDTH)
