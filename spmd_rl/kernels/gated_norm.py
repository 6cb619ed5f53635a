"""What ends a delta net: an RMSNorm of each head, times the SiLU of a gate. It computes in fp32 and rounds once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.plain import AutogradContext

_VALUES = 2048  # in one step of a block of threads
_TOKENS = 8  # over which such a block sums the weight's gradient


def gated_norm(heads: Tensor, gate: Tensor, weight: Tensor, eps: float, places: Tensor | None = None) -> Tensor:
    """Return [tokens, width] for `heads` [tokens, heads, size], in which `places` has the row of each token.

    `gate` is [tokens, width], and may be some columns of a wider tensor.
    """
    return _GatedNorm.apply(heads.contiguous(), gate, weight, eps, places)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext, heads: Tensor, gate: Tensor, weight: Tensor, eps: float, places: Tensor | None
    ) -> Tensor:
        count, head_count, size = heads.shape
        columns = triton.next_power_of_2(size)
        rows = min(triton.next_power_of_2(head_count), max(_VALUES // columns, 1))
        ctx.parts = triton.cdiv(head_count, rows)
        ctx.constants = (eps, gate.stride(0), head_count, size, rows, columns)
        ctx.save_for_backward(heads, gate, weight, places)
        output = heads.new_empty(gate.shape)
        _forward[count, ctx.parts](output, heads, gate, weight, places, *ctx.constants)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> tuple[Tensor | None, ...]:
        heads, gate, weight, places = ctx.saved_tensors
        d_heads = torch.empty_like(heads)
        d_gate = gate.new_empty(gate.shape)
        runs = triton.cdiv(len(heads), _TOKENS)
        sums = heads.new_empty(runs * ctx.parts, len(weight), dtype=torch.float32)
        inputs = d_output.contiguous(), heads, gate, weight, places
        _backward[runs, ctx.parts](d_heads, d_gate, sums, *inputs, len(heads), _TOKENS, *ctx.constants, num_warps=8)
        d_weight = sums.sum(0).to(weight.dtype) if weight.requires_grad else None
        return d_heads, d_gate, d_weight, None, None


@triton.jit
def _forward(
    output: tl.tensor,
    heads: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor | None,
    EPS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    within, is_valid, weights = _locate(weight, HEADS, SIZE, ROWS, COLUMNS)
    row = token if places is None else tl.load(places + token)
    gates = tl.load(gate + token * GATE_STRIDE + within, is_valid, 0).to(tl.float32)
    values = tl.load(heads + row * HEADS * SIZE + within, is_valid, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + EPS)
    tl.store(output + token * HEADS * SIZE + within, values * weights * gates * tl.sigmoid(gates), is_valid)


@triton.jit(do_not_specialize=["count"])
def _backward(
    d_heads: tl.tensor,
    d_gate: tl.tensor,
    sums: tl.tensor,
    d_output: tl.tensor,
    heads: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    places: tl.tensor | None,
    count: tl.int32,
    TOKENS: tl.constexpr,
    EPS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    run = tl.program_id(0).to(tl.int64)
    within, is_valid, weights = _locate(weight, HEADS, SIZE, ROWS, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for token in range(run * TOKENS, tl.minimum(run * TOKENS + TOKENS, count)):
        row = token if places is None else tl.load(places + token)
        gates = tl.load(gate + token * GATE_STRIDE + within, is_valid, 0).to(tl.float32)
        slopes = tl.load(d_output + token * HEADS * SIZE + within, is_valid, 0).to(tl.float32)
        values = tl.load(heads + row * HEADS * SIZE + within, is_valid, 0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + EPS)
        values *= scale
        share = tl.sigmoid(gates)
        d_gates = slopes * values * weights * share * (1 + gates * (1 - share))
        tl.store(d_gate + token * HEADS * SIZE + within, d_gates, is_valid)
        slopes *= gates * share
        total += slopes * values
        slopes *= weights
        along = tl.sum(slopes * values, 1, keep_dims=True) / SIZE
        tl.store(d_heads + row * HEADS * SIZE + within, (slopes - values * along) * scale, is_valid)
    column = tl.arange(0, COLUMNS)
    tl.store(sums + (run * tl.num_programs(1) + tl.program_id(1)) * SIZE + column, tl.sum(total, 0), column < SIZE)


@triton.jit
def _locate(
    weight: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Return where this block's heads lie within a token, which of those places exist, and the weights."""
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    weights = tl.load(weight + column, column < SIZE, 0).to(tl.float32)
    return head * SIZE + column, (head < HEADS) & (column < SIZE), weights
