"""SwiGLU and GeGLU, which read and write each value once. torch's compiler reads twice for the halves' gradients."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from spmd_rl.kernels.chaining import chaining_options, take_over
from spmd_rl.kernels.plain import AutogradContext

_UNITS = 1024  # in one block of threads

# GELU in its form with tanh is x sigmoid(slope (x + cubic x³)).
_GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715)


def gated_unit(mixed: Tensor, is_gelu: bool = False) -> Tensor:
    """Return the SiLU or the GELU of the last dimension's first half, times its second."""
    return _GatedUnit.apply(mixed.contiguous(), is_gelu)


def chained_swiglu(mixed: Tensor) -> Tensor:
    """Compute SwiGLU with no backward pass, as a link in a decode step's chain of kernels."""
    output = mixed.new_empty(len(mixed), mixed.shape[1] // 2)
    _launch(mixed, output, None, is_gelu=False, is_chained=True)
    return output


class _GatedUnit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, mixed: Tensor, is_gelu: bool) -> Tensor:
        output = mixed.new_empty(*mixed.shape[:-1], mixed.shape[-1] // 2)
        _launch(mixed, output, None, is_gelu)
        ctx.is_gelu = is_gelu
        ctx.save_for_backward(mixed)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, d_output: Tensor) -> tuple[Tensor, None]:
        (mixed,) = ctx.saved_tensors
        d_mixed = torch.empty_like(mixed)
        _launch(mixed, d_output.contiguous(), d_mixed, ctx.is_gelu)
        return d_mixed, None


def _launch(mixed: Tensor, output: Tensor, d_mixed: Tensor | None, is_gelu: bool, is_chained: bool = False) -> None:
    width = output.shape[-1]
    options = chaining_options(mixed.device, is_chained)
    blocks = output.numel() // width * triton.cdiv(width, _UNITS)
    _gated_unit[(blocks,)](mixed, output, d_mixed, width, _UNITS, is_gelu, **options)


@triton.jit
def _gated_unit(
    mixed: tl.tensor,
    output: tl.tensor,
    d_mixed: tl.tensor,
    WIDTH: tl.constexpr,
    UNITS: tl.constexpr,
    IS_GELU: tl.constexpr,
    IS_CHAINED: tl.constexpr,
) -> None:
    """With `d_mixed` it is the backward pass, and `output` holds the output's gradient."""
    parts = tl.cdiv(WIDTH, UNITS)
    token = (tl.program_id(0) // parts).to(tl.int64)
    unit = tl.program_id(0) % parts * UNITS + tl.arange(0, UNITS)
    place = token * 2 * WIDTH + unit
    is_valid = unit < WIDTH
    take_over(IS_CHAINED)
    gate = tl.load(mixed + place, is_valid).to(tl.float32)
    up = tl.load(mixed + place + WIDTH, is_valid).to(tl.float32)
    argument = gate
    steepness = 1.0  # of the sigmoid's argument, by the gate
    if IS_GELU:
        argument = _GELU_SLOPE * gate * (1 + _GELU_CUBIC * gate * gate)
        steepness = _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * gate * gate)
    opening = tl.sigmoid(argument)
    if d_mixed is None:
        tl.store(output + token * WIDTH + unit, gate * opening * up, is_valid)
    else:
        slope = tl.load(output + token * WIDTH + unit, is_valid) * opening
        tl.store(d_mixed + place, slope * up * (1 + gate * (1 - opening) * steepness), is_valid)
        tl.store(d_mixed + place + WIDTH, slope * gate, is_valid)
